"""Who is calling, and the least role that a route needs. A route that names none is for admins."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.routing import RouteContext

from llmgw.control.access import sign_in
from llmgw.proto.accounts import Caller, Role, highest

MONITORING = {"/health", "/metrics"}
_OPEN = {"/", sign_in.PATH, sign_in.SSO_PATH, sign_in.CALLBACK_PATH, *MONITORING}
_STATIC = "/admin/static/"


def is_open(path: str) -> bool:
    """Whether it is served to a caller who has not said who they are."""
    return path in _OPEN or path.startswith(_STATIC)


async def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


@dataclass(frozen=True)
class Needs:
    """A route's dependency that refuses a caller below a role."""

    role: Role

    async def __call__(self, caller: TheCaller) -> None:
        caller.require(self.role)


def needs(role: Role) -> list[Any]:
    """For the `dependencies` of a route or its router. Where several apply, the highest counts."""
    return [Depends(Needs(role))]


def role_of(route: RouteContext) -> Role | None:
    """None for an open route."""
    if is_open(f"{route.path}/") or is_open(route.path or ""):
        return None
    given = (each.dependency for each in getattr(route, "dependencies", ()))
    return highest([each.role for each in given if isinstance(each, Needs)] or ["admin"])


async def enforce(request: Request) -> None:
    """Runs first on every route, so that one which forgot `needs` is closed rather than open."""
    role: Role | None = request.app.state.roles.get(id(request.scope["route"]), "admin")
    if role:
        request.state.caller.require(role)
