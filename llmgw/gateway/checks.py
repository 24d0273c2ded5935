"""Refuses what a model would answer wrongly, or with an error that does not name the cause."""

import re

import msgspec

from llmgw.gateway import media, parameters
from llmgw.gateway.apis import EMBEDDINGS, Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.table import Model
from llmgw.relay.errors import ApiError

_ROUTE_OF = {"embed": "/v1/embeddings", "rerank": "/v1/rerank"}
_DOES = {"embed": "makes embeddings", "rerank": "ranks documents"}
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
# A list in which, after any texts, comes a number or another list.
_TOKEN_IDS = re.compile(rb"\[\s*+(?:%b\s*+,\s*+)*+[-0-9\[]" % _STRING)
_NULL = msgspec.Raw(b"null")
_SOME = re.compile(rb"\[\s*+[^\]]")


def check_request(model: Model, api: Api, body: Body) -> None:
    asked = body.asked
    if api.generates:
        if (task := model.route.task) in _ROUTE_OF:
            message = f"model {body.model!r} {_DOES[task]}, and writes no text; call it at {_ROUTE_OF[task]}"
            raise ApiError(400, "model_not_supported", message, param="model")
        if asked.previous_response_id and asked.previous_response_id != _NULL:
            message = (
                "this gateway stores no prompts or answers, so `previous_response_id` names nothing; "
                "send the whole conversation as `input`"
            )
            raise ApiError(400, "unsupported_parameter", message, param="previous_response_id")
        if asked.thread and asked.thread != _NULL and api in model.translates:
            message = "this gateway stores no prompts or answers, so it keeps no `thread`; send the whole conversation"
            # By this code, Anthropic's client knows to go on without one.
            details = {"error_code": "thread_unsupported_request"}
            raise ApiError(400, "unsupported_parameter", message, param="thread", details=details)
    elif api is EMBEDDINGS and not model.route.token_ids and _TOKEN_IDS.match(asked.input):
        message = (
            "`input` holds token ids, which give wrong vectors unless they come from this model's own tokenizer; "
            "send text. In LangChain, give OpenAIEmbeddings `check_embedding_ctx_length=False`. If the ids are "
            "this model's, an operator can allow them with `token_ids: true`"
        )
        raise ApiError(400, "invalid_request", message, param="input")


def for_replica(backend: Backend, dialect: Dialect, api: Api, body: Body) -> Body:
    """The request in a form that the replica's engine obeys. Raises `ApiError` if there is none."""
    asked = body.asked
    if dialect.fetches_media and (refusal := media.refusal(body)):
        raise refusal
    # The engine would leave the tools out of the prompt, or the calls in the text.
    if backend.no_tools and _SOME.match(asked.tools) and b'"none"' not in bytes(asked.tool_choice)[:40]:
        message = f"model {body.model!r} cannot call tools: {backend.no_tools}"
        raise ApiError(400, "tools_not_supported", message, param="tools")
    fields = body.fields()
    if parameters.MARKS.get(backend.engine, frozenset()).isdisjoint(fields):
        return body
    body.refuse_if_too_complex()
    adapted = parameters.adapt(backend.engine, api.path, fields, backend.no_seed)
    return body if adapted is None else Body(msgspec.json.encode(adapted))
