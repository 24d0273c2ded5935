"""An action's dialog. It is a form at one path: GET shows it, and POST carries it out or shows its dry run."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from pydantic import BaseModel
from sqlalchemy import Connection
from starlette.datastructures import QueryParams
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import render
from llmgw.api.roles import TheCaller, needs
from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.control.cluster import Cluster
from llmgw.proto.accounts import Caller, Role
from llmgw.proto.actions.action import Action, Answer, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.util.errors import BadInput, LlmgwError, NeedsConsent, Refused
from llmgw.util.files import explain

MOST_FIELDS = 20_000
_CHANGED = "Nothing was done, because this has changed since the last dry run. Read it again."
_STALE = "nothing was done, because this has changed since you opened the form; close it and open it again"


@dataclass(frozen=True)
class Form:
    """A dialog as one person has filled it in."""

    offer: "Offer"
    cluster: Cluster
    caller: Caller
    request: Request
    values: dict[str, str]
    revision: str = ""
    """Of the offer's subject, when the form was opened."""
    scope: str = ""
    """Of the dry run that was confirmed."""

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "").strip()

    def present_revision(self, db: Connection) -> str:
        return _digest([self.offer.subject(db, self)]) if self.offer.subject else ""

    def refuse_if_stale(self, db: Connection) -> None:
        if self.revision and self.revision != self.present_revision(db):
            raise Refused(_STALE)

    def body(self, **more: object) -> BaseModel:
        """The action's request, from the fields that it has. One that is left empty takes its default."""
        action = self.offer.action
        typed = {
            name: self[name] for name in self.values if name in action.request.model_fields and self[name]
        }
        request: BaseModel = action.parse(typed | more)
        return request

    async def perform(self, request: BaseModel, *, dry: bool) -> Answer[Any]:
        call = Invocation(self.cluster, self.caller, dry, self.refuse_if_stale)
        return await perform(self.offer.action, call, request)


def with_clear(typed: Mapping[str, str], *limits: str) -> dict[str, object]:
    """The fields of a request that changes limits. One of `limits` that was left empty is taken away."""
    clear = [name for name in limits if typed.get(name) == ""]
    return {**{name: text for name, text in typed.items() if name not in clear}, "clear": clear}


async def _as_typed(form: Form, dry: bool) -> Answer[Any]:
    return await form.perform(form.body(), dry=dry)


@dataclass(frozen=True)
class Offer:
    """An action in the dashboard. Only what its declaration does not settle need be given."""

    action: Action[Any, Any]
    other_dialog: Dialog | None = None
    other_fields: Sequence[Input] | None = None
    other_role: Role | None = None
    run: Callable[[Form, bool], Awaitable[Answer[Any]]] = _as_typed
    """Makes the request and performs it. It is told whether this is a dry run."""
    subject: Callable[[Connection, Form], object] | None = None
    """Reads what the form is about, as JSON values. The form is refused if that has changed since it was opened."""
    prefill: Callable[[Connection, Form], Mapping[str, str]] | None = None
    goes_to: Callable[[Any], str] = lambda _: ""
    """The page to show afterwards, from the result."""
    eager: bool = True
    """The dry run follows the typing. Not for one that asks other servers."""

    @property
    def dialog(self) -> Dialog:
        dialog = self.other_dialog or self.action.dialog
        assert dialog is not None
        return dialog

    @property
    def fields(self) -> Sequence[Input]:
        return self.action.fields if self.other_fields is None else self.other_fields


async def posted(request: Request) -> QueryParams:
    try:
        text = (await request.body()).decode()
        return QueryParams(parse_qsl(text, keep_blank_values=True, max_num_fields=MOST_FIELDS))
    except ValueError:
        raise BadInput("this form could not be read; reload the page and send it again") from None


def _values(offer: Offer, given: QueryParams) -> dict[str, str]:
    values = {each.name: " ".join(given.getlist(each.name)).replace("\r\n", "\n") for each in offer.fields}
    if any("\0" in value for value in values.values()):
        raise BadInput("a field holds a NUL character; remove it")
    return values


def _digest(what: object) -> str:
    return hashlib.sha256(json.dumps(what).encode()).hexdigest()[:32] if what else ""


def _confirmation(form: Form, scope: str) -> str:
    return _digest([form.values]) + _digest(scope)


async def _outcome(form: Form, confirm: str) -> tuple[Answer[Any], bool]:
    """And whether it was carried out."""
    await form.cluster.store.read(form.refuse_if_stale)
    if not form.offer.dialog.rehearsed or confirm == _confirmation(form, ""):
        return await form.offer.run(form, False), True
    rehearsal = await form.offer.run(form, True)
    if rehearsal.changes and confirm == _confirmation(form, rehearsal.scope):
        return await form.offer.run(replace(form, scope=rehearsal.scope), False), True
    if confirm.startswith(_confirmation(form, "")):
        rehearsal = rehearsal.model_copy(update={"warnings": [_CHANGED, *rehearsal.warnings]})
    return rehearsal, False


def _in_this_form(offer: Offer, refusal: LlmgwError) -> str:
    """A refusal names the CLI's flags, and here they are fields. Whole commands, between backticks, stay."""
    labels = {each.flag: f"“{each.label}”" for each in offer.fields if each.label}
    message = re.sub(r"`[^`]*`|--[a-z-]+", lambda found: labels.get(found[0], found[0]), str(refusal))
    return f"{message}. Tick the box to accept that" if isinstance(refusal, NeedsConsent) else message


def _page(
    form: Form, answer: Answer[Any] | None = None, *, done: bool = False, refusal: LlmgwError | None = None
) -> Response:
    offer = form.offer
    return render(
        form.request,
        "dialog.html",
        refusal.http_status if refusal else 200,
        offer=offer,
        dialog=offer.dialog,
        title=offer.dialog.title.format_map(form.values),
        path=form.request.url.path,
        values=form.values,
        answer=answer,
        done=done,
        goes_to=offer.goes_to(answer.result) if answer and done else "",
        confirm=_confirmation(form, answer.scope) if answer and answer.changes else "",
        error=_in_this_form(offer, refusal) if refusal else "",
        revision=form.revision,
    )


def add_routes(router: APIRouter, offer: Offer) -> None:
    async def show(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
        form = Form(offer, cluster, caller, request, _values(offer, request.query_params))

        def opened(db: Connection) -> Form:
            filled = offer.prefill(db, form) if offer.prefill else {}
            return replace(form, revision=form.present_revision(db), values={**form.values, **filled})

        return _page(await cluster.store.read(opened))

    async def send(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
        given = await posted(request)
        form = Form(offer, cluster, caller, request, _values(offer, given), given.get("revision", ""))
        try:
            answer, done = await _outcome(form, given.get("confirm", ""))
        except LlmgwError as error:
            return _page(form, refusal=error)
        except OSError as error:
            return _page(form, refusal=explain(error))
        return _page(form, answer, done=done)

    role = needs(offer.other_role or offer.action.role)
    router.add_api_route(offer.dialog.path, show, methods=["GET"], dependencies=role)
    router.add_api_route(offer.dialog.path, send, methods=["POST"], dependencies=role)
