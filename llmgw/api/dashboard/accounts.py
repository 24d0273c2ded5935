"""Accounts, with their passwords, ssh keys and personal tokens."""

from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import ROWS, page_router, render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.access import accounts, personal_tokens
from llmgw.store import accounts as stored

router = page_router()


@router.get("/accounts", dependencies=needs("admin"))
async def accounts_page(request: Request, cluster: TheCluster, q: str = "", group: str = "") -> Response:
    every = await cluster.store.read(stored.current)
    found = [
        each for each in every if q.lower() in f"{each.login} {each.name} {each.email} {each.role}".lower()
    ]
    found = [each for each in found if not group or group in each.groups]
    return render(request, "accounts.html", accounts=found[:ROWS], left=len(found[ROWS:]), q=q, group=group)


@router.get("/account", dependencies=needs("user"))
async def account_page(request: Request, cluster: TheCluster, caller: TheCaller, login: str = "") -> Response:
    whose = caller.acting_for(login or None)

    def read(db: Connection) -> dict[str, Any]:
        if whose == caller.login and not caller.has_account:
            return {"account": None}
        return {"account": accounts.existing(db, whose), "tokens": personal_tokens.listing(db, caller, whose)}

    return render(request, "account.html", **await cluster.store.read(read))
