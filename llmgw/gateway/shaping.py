"""Shapes a request's body for its model, and then for one backend."""

from llmgw.gateway import checks, system_messages
from llmgw.gateway.apis import CHAT, Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.body import Body
from llmgw.gateway.dialects import Dialect
from llmgw.gateway.scan import contains
from llmgw.gateway.table import Model
from llmgw.gateway.translating import as_chat
from llmgw.gateway.translation.base import Translation
from llmgw.relay.errors import ApiError


def for_model(
    api: Api, body: Body, model: Model, headers: dict[bytes, bytes]
) -> tuple[Translation | None, Body, bool]:
    """What all the model's backends are asked. With a translation, that is a chat.

    The last says whether it may have an instruction that a template would drop.
    """
    translation = None
    if api in model.translates:
        translation, body = as_chat(api, body, model, headers)
    elif api is not CHAT:
        return None, body, False
    elif contains(body.content, b'"developer"'):
        if model.route.endpoints:
            return None, body, True
        body = system_messages.with_one_opening(body)
    return translation, body, system_messages.may_have_a_late_one(body.content)


def to_go_on(body: Body, translation: Translation, dialect: Dialect) -> Body:
    """For a translated request that ends with the start of its answer. Raises `ApiError` if the engine cannot."""
    if dialect.continues_with is None:
        message = "this model cannot go on from a last message of the assistant's; end with the user's"
        raise ApiError(400, "invalid_request", message, param="messages")
    translation.may_repeat_prefill = dialect.repeats_prefill and not body.stream
    return body.with_fields(dialect.continues_with)


def for_backend(
    api: Api, body: Body, backend: Backend, dialect: Dialect, model: str, adapter: str | None, usage: bool
) -> bytes:
    """What one backend is sent. `usage` makes a stream give its counts. Raises `ApiError` if no form is obeyed."""
    model = backend.model or model
    if backend.is_replica:
        body = checks.for_replica(backend, dialect, api, body)
    if backend.adapters:
        model, fields = dialect.choose_adapter(model, adapter, backend.adapters)
        body = body.with_fields(fields)
    return body.with_usage(model, dialect) if usage else body.for_model(model)


def refuses_usage(backend: Backend, status: int, refusal: bytes) -> bool:
    """Whether it is an endpoint that does not know the field that asks for a stream's usage."""
    return not backend.is_replica and status in (400, 422) and b"stream_options" in refusal
