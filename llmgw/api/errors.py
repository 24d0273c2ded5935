"""How a refusal is answered: `{"error": text}`, or a page for a browser."""

from collections.abc import Mapping
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from llmgw.api.dashboard.pages import error_page
from llmgw.control.access.passwords import TooManyAttempts
from llmgw.util.errors import BadInput, LlmgwError, Refused
from llmgw.util.files import explain

HANDLED = (LlmgwError, OSError, RequestValidationError, HTTPException)


class Unauthenticated(Refused):
    """The caller has given no valid token or session."""

    http_status = 401


class TooLarge(BadInput):
    """A request's body is over the limit."""

    http_status = 413


def from_browser(request: Request) -> bool:
    """Whether the path is one where a cookie counts."""
    return f"{request.scope['path']}/".startswith(("/admin/", "/temporal/"))


def _answer(request: Request, text: str, status: int, headers: Mapping[str, str] | None = None) -> Response:
    if from_browser(request) and "text/html" in request.headers.get("accept", ""):
        response = error_page(request, text, status)
    else:
        response = JSONResponse({"error": text}, status)
    response.headers.update(headers or {})
    return response


def refusal(request: Request, error: LlmgwError) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if isinstance(error, Unauthenticated) else {}
    if isinstance(error, TooManyAttempts):
        headers["Retry-After"] = str(error.retry_after)
    return _answer(request, str(error), error.http_status, headers)


def _problem(found: Mapping[str, Any]) -> str:
    """llmgw's own checks name their subject. Pydantic's need to be told where they apply."""
    message = str(found["msg"])
    if found["type"] == "value_error":
        return message.removeprefix("Value error, ")
    return f"{'.'.join(map(str, found['loc'][1:])) or 'body'}: {message}"


async def handle(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Without the values, which may be secrets.
        return _answer(request, "; ".join(map(_problem, error.errors()[:5])), 400)
    if isinstance(error, HTTPException):
        # FastAPI wraps whatever is raised while it reads a body.
        if isinstance(error.__cause__, LlmgwError):
            return refusal(request, error.__cause__)
        text = f"{request.method} {request.url.path}: {error.detail}"
        return _answer(request, text, error.status_code, error.headers)
    refused = explain(error) if isinstance(error, OSError) else error
    assert isinstance(refused, LlmgwError)
    return refusal(request, refused)
