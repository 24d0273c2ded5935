"""Rendering: the templates, the headers of every page, and errors as pages."""

import hashlib
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from starlette.responses import HTMLResponse, Response

from llmgw import __version__
from llmgw.api.dashboard import wording
from llmgw.util.errors import BadInput, LlmgwError

_HERE = Path(__file__).parent
_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
STATIC = {
    file.name: (file.read_bytes(), _TYPES[file.suffix])
    for file in sorted((_HERE / "static").iterdir())
    if file.suffix in _TYPES
}
EDITION = hashlib.sha256(b"".join(content for content, _ in STATIC.values())).hexdigest()[:12]
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
}
"""`Access` adds those that every answer has."""
ROWS = 500
"""The most that a page lists, unless it has further pages."""

_templates = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
    finalize=lambda value: "" if value is None else value,
)
_templates.filters.update(wording.FILTERS)
_templates.globals.update(
    url=wording.url,
    version=__version__,
    edition=EDITION,
)


def render(request: Request, template: str, /, status: int = 200, **values: Any) -> Response:
    caller = getattr(request.state, "caller", None)
    given = {
        "me": caller,
        "may": caller.may if caller else lambda _: False,
        "csrf": getattr(request.state, "csrf", ""),
        "query": request.query_params,
    }
    text = _templates.get_template(template).render(given | values)
    return HTMLResponse(text.encode(errors="replace"), status, HEADERS)


def error_page(request: Request, message: str, status: int) -> Response:
    heading = {403: "Not allowed", 404: "Not found", 503: "Not available"}.get(status, "That did not work")
    return render(request, "error.html", status, heading=heading, message=message)


def filled_in(request: Request, names: Iterable[str]) -> dict[str, str]:
    """Those of a page's filters that are not empty."""
    return {name: value for name in names if (value := request.query_params.get(name, "").strip())}


class _Page(APIRoute):
    """A route that answers an error with a page, where the API would give JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def or_error_page(request: Request) -> Response:
            try:
                if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
                    raise BadInput("this address holds a NUL character")
                return await handle(request)
            except LlmgwError as error:
                return error_page(request, str(error), error.http_status)
            except RequestValidationError as error:
                first = error.errors()[0]
                return error_page(request, f"this address's `{first['loc'][-1]}`: {first['msg']}", 400)

        return or_error_page


def page_router() -> APIRouter:
    return APIRouter(prefix="/admin", route_class=_Page, include_in_schema=False)
