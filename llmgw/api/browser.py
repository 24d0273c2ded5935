"""Signing a browser in and out."""

import re

from fastapi import APIRouter, Request
from starlette.responses import RedirectResponse, Response

from llmgw.api import cookies, origins
from llmgw.api.access import ANOTHER_SITE, STALE_FORM
from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import sign_in
from llmgw.control.access.passwords import TooManyAttempts

HOME = "/admin"
FIRST_PASSWORD = "/admin/first-password"
_WRONG = "the login or the password is wrong"
_USED_LINK = "this link is used or too old; `llmgw ctl dashboard` prints a new one"

router = APIRouter(include_in_schema=False)


def destination(wanted: str) -> str:
    """Only a page of this server, so that a link to the sign-in form cannot lead anywhere else."""
    return wanted if re.fullmatch(r"/(admin|temporal)([/?][!-\[\]-~]{0,2000})?", wanted) else HOME


def form(request: Request, status: int = 200, error: str = "", login: str = "", next: str = "") -> Response:
    visit = cookies.visit(request)
    response = render(
        request,
        "sign_in.html",
        status,
        error=error and f"{error[0].upper()}{error[1:]}.",
        login=login[:64],
        next=destination(next),
        csrf=cookies.csrf_token(visit),
        sso=request.app.state.backend.cluster.config.sso is not None,
    )
    cookies.give(request, response, "visit", visit, None)
    return response


def enter(request: Request, session: str, next: str) -> Response:
    response = RedirectResponse(destination(next), 303)
    cookies.give(request, response, "session", session, sign_in.SESSION_LIFE)
    return response


@router.get("/")
async def home() -> Response:
    return RedirectResponse(HOME, 303)


@router.get(sign_in.PATH)
async def sign_in_form(request: Request, cluster: TheCluster, token: str = "", next: str = "") -> Response:
    if not token:
        return form(request, next=next)
    if (session := await sign_in.with_link(cluster.store, token)) is None:
        return form(request, 401, _USED_LINK, next=next)
    if not next and await cluster.store.read(sign_in.needs_password, session):
        next = FIRST_PASSWORD
    return enter(request, session, next)


@router.post(sign_in.PATH)
async def sign_in_with_password(request: Request, cluster: TheCluster) -> Response:
    fields = cookies.form_fields(await request.body())
    login, next = fields.get("login", ""), fields.get("next", "")
    if origins.same_origin(request) is False:
        return form(request, 403, ANOTHER_SITE)
    if not cookies.csrf_matches(cookies.read(request, "visit"), fields.get("csrf", "")):
        return form(request, 403, STALE_FORM, login, next)
    address = origins.client_address(request, cluster.config)
    try:
        session = await sign_in.with_password(cluster.store, login, fields.get("password", ""), address)
    except TooManyAttempts as error:
        response = form(request, error.http_status, str(error), login, next)
        response.headers["Retry-After"] = str(error.retry_after)
        return response
    return enter(request, session, next) if session else form(request, 401, _WRONG, login, next)


@router.post("/admin/sign-out", dependencies=needs("user"))
async def sign_out(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
    await cluster.store.write(sign_in.sign_out, caller)
    response = RedirectResponse(sign_in.PATH, 303)
    cookies.give(request, response, "session", "", 0)
    return response
