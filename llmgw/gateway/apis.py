"""The APIs that are relayed. No other path of a backend is reached on a client's behalf."""

from dataclasses import dataclass
from typing import Any

from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.streams import MessagesStream, ResponsesStream, Stream
from llmgw.gateway.translation.base import Translation
from llmgw.gateway.translation.messages import MessagesTranslation
from llmgw.gateway.translation.responses import ResponsesTranslation
from llmgw.relay.errors import ApiError
from llmgw.relay.exchange import Exchange


@dataclass(frozen=True, slots=True, eq=False)
class Api:
    """Describes one route that is relayed: how its streams are read, how it is probed, and how an answer is known."""

    path: bytes
    """After `/v1`, or an endpoint's own base."""
    stream: type[Stream] | None
    probe: dict[str, Any]
    """Its smallest request, but for the model."""
    answer_holds: bytes
    """Text that is in each of its answers."""
    generates: bool = True
    translation: type[Translation] | None = None
    """Serves it with the chat completions of a backend that lacks it."""


_HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

CHAT = Api(b"/chat/completions", ChunkStream, _HI, b'"choices"')
COMPLETIONS = Api(b"/completions", ChunkStream, {"prompt": "Hi", "max_tokens": 1}, b'"choices"')
# Servers name the list of vectors, or of scores, in many ways.
EMBEDDINGS = Api(b"/embeddings", None, {"input": "Hi"}, b"[", generates=False)
RERANK = Api(b"/rerank", None, {"query": "Hi", "documents": ["Hello"]}, b"[", generates=False)
RESPONSES = Api(
    b"/responses",
    ResponsesStream,
    {"input": "Hi", "max_output_tokens": 16, "store": False},
    b'"output"',
    translation=ResponsesTranslation,
)
MESSAGES = Api(b"/messages", MessagesStream, _HI, b'"content"', translation=MessagesTranslation)
COUNT_TOKENS = Api(b"/messages/count_tokens", None, _HI, b'"input_tokens"')
TOKENIZE = Api(b"/tokenize", None, {"prompt": "Hi"}, b'"tokens"', generates=False)

APIS = {b"/v1" + api.path: api for api in (CHAT, COMPLETIONS, EMBEDDINGS, RERANK, RESPONSES, MESSAGES)}
COUNTERS = {b"/v1/messages/count_tokens": COUNT_TOKENS, b"/tokenize": TOKENIZE, b"/v1/tokenize": TOKENIZE}
MODELS = b"/v1/models"


def is_about_models(path: bytes) -> bool:
    """Whether it asks for the list of models, or for one of them."""
    return path == MODELS or path.startswith(MODELS + b"/")


def speaks_anthropic(exchange: Exchange) -> bool:
    """A route of one API settles it. Elsewhere, such as in the list of models, the client's header does."""
    path = exchange.path
    if path in APIS:
        return APIS[path] is MESSAGES
    return path.startswith(b"/v1/messages") or b"anthropic-version" in exchange.headers


def refuse(exchange: Exchange, error: ApiError) -> None:
    body = error.anthropic_body() if speaks_anthropic(exchange) else error.openai_body()
    exchange.reply(error.status, error.fields, body)
