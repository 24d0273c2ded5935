"""Refuses what a model would answer wrongly, or with an error that does not name the cause."""

import re

import msgspec

from llmgw.gateway.apis import EMBEDDINGS, Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.table import Model
from llmgw.relay.errors import ApiError

_ROUTE_OF = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_DOES = {"embed": "makes embeddings", "rerank": "ranks documents"}
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
# A list in which, after any texts, comes a number or another list.
_TOKEN_IDS = re.compile(rb"\[\s*+(?:%b\s*+,\s*+)*+[-0-9\[]" % _STRING)
_SOME = re.compile(rb"\[\s*+[^\]]")


def check_request(model: Model, api: Api, body: Body) -> None:
    if api.generates:
        if (task := model.route.task) in _ROUTE_OF:
            message = f"model {body.model!r} {_DOES[task]}, and writes no text; call it at {_ROUTE_OF[task]}"
            raise ApiError(400, "model_not_supported", message, param="model")
        if (earlier := body.asked.previous_response_id) and earlier != msgspec.Raw(b"null"):
            message = (
                "this gateway stores no prompts or answers, so `previous_response_id` names nothing; "
                "send the whole conversation as `input`"
            )
            raise ApiError(400, "unsupported_parameter", message, param="previous_response_id")
    elif api is EMBEDDINGS and not model.route.token_ids and _TOKEN_IDS.match(body.asked.input):
        message = (
            "`input` holds token ids, which give wrong vectors unless they come from this model's own tokenizer; "
            "send text. In LangChain, give OpenAIEmbeddings `check_embedding_ctx_length=False`. If the ids are "
            "this model's, an operator can allow them with `token_ids: true`"
        )
        raise ApiError(400, "invalid_request", message, param="input")


def refuse_tools(backend: Backend, body: Body) -> ApiError | None:
    """For a replica that cannot call tools. Its engine would leave them out of the prompt, or the calls in the text."""
    asked = body.asked
    if not _SOME.match(asked.tools) or b'"none"' in bytes(asked.tool_choice)[:40]:
        return None
    message = f"model {body.model!r} cannot call tools: {backend.no_tools}"
    return ApiError(400, "tools_not_supported", message, param="tools")
