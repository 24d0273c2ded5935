"""The browser's cookies, and the CSRF token that is derived from one."""

import hmac
import re
from typing import Literal
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response

from llmgw.api.origins import over_https
from llmgw.proto.address import Address
from llmgw.security.tokens import new_token

Purpose = Literal["session", "visit"]
"""A visit's cookie is random and stored nowhere. It protects signing in, which has no session yet."""

PREFIX = "llmgw_"


def _name(request: Request, purpose: Purpose) -> str:
    """Cookies ignore ports, so two clusters on one host would sign each other's users out."""
    return f"{PREFIX}{purpose}_{Address.parse(request.headers['host'], 80).port}"


def read(request: Request, purpose: Purpose) -> str:
    return request.cookies.get(_name(request, purpose), "")


def visit(request: Request) -> str:
    """The browser's own secret, or a new one."""
    found = read(request, "visit")
    return found if re.fullmatch(r"[\w-]{43}", found, re.ASCII) else new_token()


def give(request: Request, response: Response, purpose: Purpose, secret: str, life: float | None) -> None:
    response.set_cookie(
        _name(request, purpose),
        secret,
        None if life is None else int(life),
        httponly=True,
        samesite="lax",
        secure=over_https(request),
    )


def csrf_token(secret: str) -> str:
    return hmac.new(secret.encode(), b"csrf", "sha256").hexdigest()


def csrf_matches(secret: str, given: str) -> bool:
    return bool(secret) and hmac.compare_digest(csrf_token(secret).encode(), given.encode())


def form_fields(body: bytes) -> dict[str, str]:
    try:
        return dict(parse_qsl(body.decode(errors="replace"), max_num_fields=2000))
    except ValueError:
        return {}
