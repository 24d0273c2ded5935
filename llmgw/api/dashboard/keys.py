"""API keys and their usage. The role `user` sees only its own."""

import time
from typing import Any

from fastapi import Request
from sqlalchemy import Connection
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard import charts
from llmgw.api.dashboard.charts import PERIODS, POINTS, Period
from llmgw.api.dashboard.forms import Dialog, Field, Form, Result, action
from llmgw.api.dashboard.pages import page_router, render
from llmgw.api.keys import visible
from llmgw.api.roles import TheCaller, needs
from llmgw.api.usage import download_usage
from llmgw.control.access import keys
from llmgw.proto.keys import RATES, Allowance, KeyRequest
from llmgw.store import keys as stored
from llmgw.store import usage
from llmgw.util.errors import NotFound

router = page_router()

ROWS = 500
_LIMITS = [
    Field("models", "Models", hint="With commas between them.", example="all", half=True),
    Field("expires", "Expires after", hint="Such as 90d.", example="never", half=True),
    Field("rpm", "Requests a minute", "number", half=True),
    Field("tpm", "Tokens a minute", "number", half=True),
    Field("concurrent", "Requests at once", "number", half=True),
]


@router.get("/keys", dependencies=needs("user"))
async def keys_page(request: Request, cluster: TheCluster, caller: TheCaller, q: str = "") -> Response:
    def read(db: Connection) -> dict[str, Any]:
        every = stored.every(db, visible(caller, None))
        found = [key for key in every if q.lower() in f"{key.name} {key.account or ''} {key.prefix}".lower()]
        found.sort(key=lambda key: (key.state != "active", -key.created_at))
        own = stored.allowance_of(db, caller.login)
        return {
            "keys": found[:ROWS],
            "left": len(found[ROWS:]),
            "allowances": stored.allowances(db) if caller.may("admin") else [own] if own else [],
            "may_create": caller.may("admin") or bool(own and own.keys),
        }

    return render(request, "keys.html", q=q, **await cluster.store.read(read))


def _models(form: Form) -> list[str] | None:
    return [name.strip() for name in form["models"].split(",") if name.strip()] if form["models"] else None


_CREATE = Dialog(
    "Create an API key",
    "Create",
    [
        Field("name", "Name", required=True),
        *_LIMITS,
        Field("account", "Account", example="your own", half=True, role="admin"),
    ],
    about="A limit that is left empty is as high as you may set it.",
)


@action(router, "/create-key", "user", _CREATE)
async def create(form: Form) -> Result:
    request = form.body(KeyRequest, "name", "account", "expires", *RATES, models=_models(form))
    made = await form.write(keys.create, form.caller.login, request, admin=form.caller.may("admin"))
    return Result(f"Created the key {made.name}.", warnings=made.notes, secret=made.key)


def _key(db: Connection, form: Form) -> list[object]:
    """Only that very key. By its name alone, an admin would reach another account's once it is gone."""
    owner = (form["account"] or None) if form.caller.may("admin") else form.caller.login
    if found := stored.named(db, form["name"], owner):
        return [(key.prefix, key.created_at) for key in found]
    raise NotFound("that key is gone, or was revoked meanwhile")


_REVOKE = Dialog(
    "Revoke the key {name}",
    "Revoke",
    [Field("name", kind="hidden"), Field("account", kind="hidden")],
    about="Whatever uses it stops working. This cannot be undone.",
    subject=_key,
    harmful=True,
)


@action(router, "/revoke-key", "user", _REVOKE)
async def revoke(form: Form) -> Result:
    await form.write(
        keys.revoke, form.caller.login, form["name"], form["account"] or None, admin=form.caller.may("admin")
    )
    return Result(f"Revoked the key {form['name']}.")


def _allowance(db: Connection, form: Form) -> list[object]:
    return [each.model_dump(mode="json") for each in stored.allowances(db) if each.account == form["was"]]


async def _as_it_is(form: Form) -> dict[str, str]:
    if not form["was"]:
        return {}
    found = await form.cluster.store.read(stored.allowance_of, form["was"])
    if found is None or found.account != form["was"]:
        raise NotFound(f"there is no allowance for {form['was'][:80]!r}")
    return {
        "account": found.account,
        "keys": str(found.keys),
        "models": ", ".join(found.models or ()),
        "expires": f"{found.expires:.12g}s" if found.expires else "",
        **{rate: str(getattr(found, rate) or "") for rate in RATES},
    }


_ALLOW = Dialog(
    "Allow an account its own keys",
    "Allow",
    [
        Field("was", kind="hidden"),
        Field("account", "Account", hint="A login, or * for all who have no allowance.", required=True),
        *_LIMITS,
        Field("keys", "Keys at a time", "number", example="5", half=True),
    ],
    about="The most that each of its keys may have. Keys that it has made are cut down to this.",
    rehearsed=True,
    subject=_allowance,
)


@action(router, "/allow-keys", "admin", _ALLOW, _as_it_is)
async def allow(form: Form) -> Result:
    allowance = form.body(Allowance, "account", "keys", "expires", *RATES, models=_models(form))
    if form.dry:
        notes = await form.cluster.store.read(keys.preview_allowance, allowance)
        cuts = "\n".join(["cuts:", *notes])
        return Result(f"Sets the allowance of {allowance.account}.", warnings=notes, scope=cuts)
    await form.write(keys.allow, form.caller.login, allowance)
    return Result(f"Set the allowance of {allowance.account}.")


@router.get("/usage", dependencies=needs("user"))
async def usage_page(
    request: Request,
    cluster: TheCluster,
    caller: TheCaller,
    period: Period = "24h",
    account: str = "",
    key: str = "",
    model: str = "",
) -> Response:
    whose, since = visible(caller, account or None), time.time() - PERIODS[period]

    def read(db: Connection) -> dict[str, Any]:
        rows = [
            r for r in usage.totals(db, since, None, whose) if key in ("", r.key) and model in ("", r.model)
        ]
        points = usage.series(db, since, None, POINTS, whose, key or None, model or None)
        rows.sort(key=lambda row: -(row.prompt_tokens + row.completion_tokens))
        return {"rows": rows, "charts": charts.of_usage(points)}

    return render(
        request,
        "usage.html",
        period=period,
        all_periods=PERIODS,
        given={"account": account, "key": key, "model": model},
        most_rows=ROWS,
        **await cluster.store.read(read),
    )


@router.get("/usage.csv", dependencies=needs("user"))
async def usage_file(
    cluster: TheCluster,
    caller: TheCaller,
    period: Period = "24h",
    account: str = "",
    key: str = "",
    model: str = "",
) -> Response:
    times = (time.time() - PERIODS[period], None)
    return await download_usage(cluster, caller, times, account or None, key or None, model or None)
