"""Actions. Each is a form at one path: GET shows it, and POST carries it out or shows its dry run."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Concatenate, Literal, ParamSpec, TypeVar
from urllib.parse import parse_qsl

from fastapi import APIRouter, Request
from pydantic import BaseModel, ValidationError
from sqlalchemy import Connection
from starlette.datastructures import QueryParams
from starlette.responses import Response

from llmgw.api.backend import TheCluster
from llmgw.api.dashboard.pages import render
from llmgw.api.roles import Caller, TheCaller, needs
from llmgw.control.cluster import Cluster
from llmgw.proto.accounts import Role
from llmgw.proto.insight import Move
from llmgw.store.decisions import Change
from llmgw.util.errors import BadInput, LlmgwError, Refused
from llmgw.util.files import explain

M = TypeVar("M", bound=BaseModel)
P = ParamSpec("P")
T = TypeVar("T")
MOST_FIELDS = 20_000
_CHANGED = "Nothing was done, because this has changed since the last dry run. Read it again."
_STALE = "nothing was done, because this has changed since you opened the form; close it and open it again"


@dataclass(frozen=True)
class Field:
    name: str
    label: str = ""
    kind: Literal["text", "area", "check", "select", "password", "number", "hidden"] = "text"
    hint: str = ""
    example: str = ""
    options: Sequence[str] = ()
    required: bool = False
    half: bool = False
    role: Role = "user"
    """The least that is shown it."""


@dataclass(frozen=True)
class Dialog:
    title: str
    """May name fields, as `{domain}`."""
    button: str
    fields: Sequence[Field]
    about: str = ""
    rehearsed: bool = False
    """Its dry run is shown first, and only the very values that were shown can be confirmed."""
    eager: bool = True
    """The dry run follows the typing. Not for one that asks other servers."""
    harmful: bool = False
    subject: "Callable[[Connection, Form], object] | None" = None
    """Reads what the form is about, as JSON values. The form is refused if that has changed since it was opened."""


@dataclass(frozen=True)
class Result:
    words: str
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    moves: Sequence[Move] | None = None
    secret: str = ""
    """Shown this once."""
    goes_to: str = ""
    possible: bool = True
    """False for a dry run that leaves nothing to confirm."""
    scope: str = ""
    """What a dry run would act on, where the fields alone do not settle that. It must not have changed by the
    time of the confirmation."""


def checked(model: type[M], given: Mapping[str, object]) -> M:
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = [
            ": ".join([*map(str, found["loc"][:1]), found["msg"].removeprefix("Value error, ")])
            for found in error.errors()[:5]
        ]
        raise BadInput("; ".join(problems)) from None


@dataclass(frozen=True)
class Form:
    cluster: Cluster
    caller: Caller
    request: Request
    values: dict[str, str] = field(default_factory=dict)
    dry: bool = False
    scope: str = ""
    """Of the dry run that was confirmed."""
    subject: "Callable[[Connection, Form], object] | None" = None
    revision: str = ""
    """Of the subject, when the form was opened."""

    def present_revision(self, db: Connection) -> str:
        return _digest([self.subject(db, self)]) if self.subject else ""

    def refuse_if_stale(self, db: Connection) -> None:
        if self.revision and self.revision != self.present_revision(db):
            raise Refused(_STALE)

    def guarded(self, change: Change[T]) -> Change[T]:
        """Puts the check of the subject into the change's transaction."""

        def checked_first(db: Connection) -> T:
            self.refuse_if_stale(db)
            return change(db)

        return checked_first

    async def write(
        self, command: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return await self.cluster.store.write(self.guarded(lambda db: command(db, *args, **kwargs)))

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, "").strip()

    def words(self, name: str) -> list[str]:
        return list(dict.fromkeys(self[name].replace(",", " ").split()))

    def body(self, model: type[M], *names: str, **more: object) -> M:
        """Checked as the admin API checks it. A field left empty takes its default."""
        return checked(model, {name: self[name] for name in names if self[name]} | more)


Run = Callable[[Form], Awaitable[Result]]
Prefill = Callable[[Form], Awaitable[Mapping[str, str]]]


async def posted(request: Request) -> QueryParams:
    try:
        text = (await request.body()).decode()
        return QueryParams(parse_qsl(text, keep_blank_values=True, max_num_fields=MOST_FIELDS))
    except ValueError:
        raise BadInput("this form could not be read; reload the page and send it again") from None


def _values(dialog: Dialog, given: QueryParams) -> dict[str, str]:
    values = {each.name: " ".join(given.getlist(each.name)).replace("\r\n", "\n") for each in dialog.fields}
    if any("\0" in value for value in values.values()):
        raise BadInput("a field holds a NUL character; remove it")
    return values


def _digest(what: object) -> str:
    return hashlib.sha256(json.dumps(what).encode()).hexdigest()[:32] if what else ""


def _confirmation(form: Form, scope: str) -> str:
    return _digest([form.values]) + _digest(scope)


async def _outcome(dialog: Dialog, form: Form, run: Run, confirm: str) -> tuple[Result, bool]:
    """And whether it was carried out."""
    await form.cluster.store.read(form.refuse_if_stale)
    if not dialog.rehearsed or confirm == _confirmation(form, ""):
        return await run(form), True
    rehearsal = await run(replace(form, dry=True))
    if rehearsal.possible and confirm == _confirmation(form, rehearsal.scope):
        return await run(replace(form, scope=rehearsal.scope)), True
    if confirm.startswith(_confirmation(form, "")):
        rehearsal = replace(rehearsal, warnings=[_CHANGED, *rehearsal.warnings])
    return rehearsal, False


def _with_labels(dialog: Dialog, message: str) -> str:
    """A refusal names the CLI's flags, and here they are fields. Whole commands, between backticks, stay."""
    labels = {f"--{each.name.replace('_', '-')}": f"“{each.label}”" for each in dialog.fields if each.label}
    return re.sub(r"`[^`]*`|--[a-z-]+", lambda found: labels.get(found[0], found[0]), message)


async def _answer(dialog: Dialog, form: Form, run: Run | None, confirm: str = "") -> Response:
    result, done, refusal = None, False, None
    try:
        if run:
            result, done = await _outcome(dialog, form, run, confirm)
    except (LlmgwError, OSError) as error:
        refusal = explain(error) if isinstance(error, OSError) else error
        if not isinstance(refusal, LlmgwError):
            raise
    return render(
        form.request,
        "dialog.html",
        refusal.http_status if isinstance(refusal, LlmgwError) else 200,
        dialog=dialog,
        title=dialog.title.format_map(form.values),
        path=form.request.url.path,
        values=form.values,
        result=result,
        done=done,
        confirm=_confirmation(form, result.scope) if result and result.possible else "",
        error=_with_labels(dialog, str(refusal or "")),
        revision=form.revision,
    )


def action(
    router: APIRouter, path: str, role: Role, dialog: Dialog, prefill: Prefill | None = None
) -> Callable[[Run], Run]:
    def register(run: Run) -> Run:
        async def show(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
            values = _values(dialog, request.query_params)
            form = Form(cluster, caller, request, values, dry=True, subject=dialog.subject)
            # Before the prefill, so that a change between the two reads makes the form stale.
            form = replace(form, revision=await cluster.store.read(form.present_revision))
            if prefill:
                form.values.update(await prefill(form))
            return await _answer(dialog, form, None)

        async def send(request: Request, cluster: TheCluster, caller: TheCaller) -> Response:
            given = await posted(request)
            values, revision = _values(dialog, given), given.get("revision", "")
            form = Form(cluster, caller, request, values, subject=dialog.subject, revision=revision)
            return await _answer(dialog, form, run, given.get("confirm", ""))

        router.add_api_route(path, show, methods=["GET"], dependencies=needs(role))
        router.add_api_route(path, send, methods=["POST"], dependencies=needs(role))
        return run

    return register
