"""The ways in which a backend fails a request, and what the client is told of each."""

from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from llmgw.gateway import refusals
from llmgw.gateway.backends import Backend
from llmgw.gateway.usage import UNREADABLE
from llmgw.proto.runner import RETRY_HEADER
from llmgw.relay.connection import Call
from llmgw.relay.errors import ApiError, Unreachable, UpstreamError

_TRY_ELSEWHERE = RETRY_HEADER.encode()
_MAY_BE_THE_CALLERS = frozenset({400, 413, 422, 500, 501})
_PROMPT_FIELD = {
    b"/completions": "prompt",
    b"/embeddings": "input",
    b"/rerank": "documents",
    b"/responses": "input",
}


class Cause(Enum):
    """Whose fault a failure is. It decides whether the backend is left out, and whether another is tried."""

    BAD_REQUEST = auto()
    """The client gets the backend's refusal, and no other backend is tried."""
    UNREACHABLE = auto()
    """It never took the request. It is left out until it answers a health check."""
    DIED = auto()
    """It hung up, or its engine did. It is left out until it computes a token."""
    UNHEALTHY = auto()
    """It went silent, or said that it cannot serve. It is left out until it computes a token."""
    UNCLEAR = auto()
    """Only this request avoids it. A 500 may be for bad input that `refusals` does not know, with which a client
    could otherwise take every replica out."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why an attempt gave no whole answer."""

    cause: Cause
    why: str
    """For the log, so it holds nothing that the backend said."""
    error: ApiError
    """For the client."""


def of_connection(backend: Backend, error: UpstreamError) -> Failure:
    cause = Cause.UNREACHABLE if isinstance(error, Unreachable) else Cause.DIED
    return Failure(cause, str(error), _incomplete(backend, 502, "backend_failed", str(error)))


def silent(backend: Backend, why: str) -> Failure:
    return Failure(Cause.UNHEALTHY, why, _incomplete(backend, 504, "backend_timeout", why))


def of_error(backend: Backend, error: ApiError) -> Failure:
    """For an error, or something that is no answer, under a status of success."""
    why = "it answered with an error, or with something that is no answer"
    if error.status >= 500:
        return Failure(Cause.UNCLEAR, why, _incomplete(backend, 502, "backend_failed", str(error)))
    error.headers.append(backend.header)
    return Failure(Cause.BAD_REQUEST, why, error)


def of_status(backend: Backend, call: Call, body: bytes, path: bytes = b"") -> Failure:
    """For a status of 300 or more. `path` is that of the client's API, after `/v1`."""
    status = call.status
    if status == 503 and _TRY_ELSEWHERE in call.headers:
        return of_connection(backend, Unreachable("it is starting or stopping"))
    if mistake := _callers_mistake(backend, status, body, path):
        mistake.headers.append(backend.header)
        return Failure(Cause.BAD_REQUEST, f"it answered {status}", mistake)
    if status == 500 or status in refusals.BACKENDS_OWN:
        cause = Cause.UNCLEAR
    elif status == 502 and backend.is_replica:
        # Its runner is about to start another engine.
        cause = Cause.DIED
    elif status > 501:
        cause = Cause.UNHEALTHY
    else:
        cause = Cause.BAD_REQUEST
    return Failure(cause, f"it answered {status}", _backend_error(backend, call, body))


def _callers_mistake(backend: Backend, status: int, body: bytes, path: bytes) -> ApiError | None:
    if status in _MAY_BE_THE_CALLERS:
        return refusals.explain(refusals.fields_of(body), _PROMPT_FIELD.get(path, "messages"))
    if status == 404 and backend.is_replica and refusals.fields_of(body).get("message") == "Not Found":
        # vLLM has only the routes of its model's task. From an endpoint, this may mean a wrong URL.
        message = "this model does not answer on this route; /v1/models gives each model's `task`"
        return ApiError(400, "invalid_request", message, param="model")
    return None


def unavailable(model: str, why: str) -> ApiError:
    return ApiError(503, "model_unavailable", f"model {model!r} cannot answer now: {why}", retry_after=2)


def _incomplete(backend: Backend, status: int, code: str, why: str) -> ApiError:
    message = f"backend {backend.name} failed before its answer was complete: {why}"
    return ApiError(status, code, message, headers=[backend.header])


class _Detail(msgspec.Struct):
    """The inner object of an error, in both OpenAI's and Anthropic's shape."""

    message: str


class _Error(msgspec.Struct):
    """The fields in which backends give an error."""

    type: str | None = None
    error: _Detail | str | None = None
    message: str | None = None


class _Verbatim(ApiError):
    """Passes a backend's error on unchanged, with all its fields, to clients of the API whose shape it has."""

    openai = anthropic = b""

    def openai_body(self) -> bytes:
        return self.openai or super().openai_body()

    def anthropic_body(self) -> bytes:
        return self.anthropic or super().anthropic_body()


def _backend_error(backend: Backend, call: Call, body: bytes) -> ApiError:
    status, headers = call.status, [backend.header]
    if status < 400:
        message = (
            f"backend {backend.name} answered with a redirect ({status}); put its new URL in `endpoints`"
        )
        return ApiError(502, "backend_failed", message, headers=headers)
    if status in refusals.BACKENDS_OWN:
        # The client's key was good, so it must not be blamed. The body may quote the endpoint's key.
        what = "certificate" if backend.is_replica else "credentials; check the model's `api_key`"
        message = f"backend {backend.name} answered {status} to the gateway's {what}"
        return ApiError(502, "backend_failed", message, headers=headers)
    if b"retry-after" in call.headers:
        headers.append((b"retry-after", call.headers[b"retry-after"]))
    try:
        said = msgspec.json.decode(body, type=_Error)
    except UNREADABLE:
        said = _Error()
    if not isinstance(said.error, _Detail):
        words = said.error or said.message or body[:500].decode(errors="replace").strip()
        message = f"backend {backend.name} answered {status}: {words}"
        return ApiError(status, "backend_error", message, headers=headers)
    error = _Verbatim(status, "backend_error", said.error.message, headers=headers)
    if said.type == "error":
        error.anthropic = body
    else:
        error.openai = body
    return error
