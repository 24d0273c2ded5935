"""The declaration of an action, and its answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, Field, computed_field

from llmgw.proto.accounts import Role
from llmgw.proto.actions.inputs import Input, checked
from llmgw.proto.base import Message
from llmgw.proto.insight import Move
from llmgw.util.host_lists import MOST_NAMES

R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")

NodeNames = Annotated[
    list[str],
    Field(min_length=1, max_length=MOST_NAMES),
    AfterValidator(lambda names: list(dict.fromkeys(names))),
]


class Answer(Message, Generic[T]):
    """What an action did, or in a dry run would do: as a typed result for programs, and in words for people."""

    result: T
    summary: str
    details: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    refusals: list[str] = Field(default_factory=list)
    """The parts of the request that are not carried out, although the rest is."""
    moves: list[Move] | None = None
    """What the planner does next. None where it was not asked."""
    operations: list[str] = Field(default_factory=list)
    """The ids to follow."""
    secret: str = Field("", repr=False)
    """Shown this once."""
    changes: bool = True
    """False if the request leaves everything as it is."""
    scope: str = ""
    """What it acts on, where the request alone does not settle that. A dialog's confirmation holds only while
    this is what its dry run showed."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def notes(self) -> list[str]:
        """All of its sentences, for a program that only prints them."""
        return [self.summary, *self.refusals, *self.warnings, *self.details]


@dataclass(frozen=True)
class Dialog:
    """How the dashboard and the console offer an action."""

    path: str
    """Under /admin."""
    title: str
    """May name fields, as `{domain}`."""
    button: str
    rehearsed: bool = False
    """The dashboard shows its dry run first, and only the very values that were shown can be confirmed."""
    harmful: bool = False


@dataclass(frozen=True, eq=False)
class Action(Generic[R, T]):
    """Something that an operator can change, with all that the admin API, the CLI and the dialogs need to offer it."""

    name: str
    """Also the route's id in the OpenAPI document."""
    route: str
    """The method, and the path under /api/v1. A part in braces is a field of the request."""
    role: Role
    """The least that may do it."""
    request: type[R]
    result: type[T]
    summary: str
    about: str = ""
    inputs: Sequence[Input] = ()
    body: type[BaseModel] | None = None
    """For a route that has fields in its path: the model of the others. DELETE takes them from the query."""
    per_node: bool = False
    """It takes `nodes`, and its result is a list with an entry for each. `/nodes/ID/…` then does it for one."""
    has_dry_run: bool = True
    command: str = ""
    """Its place under `llmgw ctl`. Empty where the command needs more than `inputs`, and is written by hand."""
    follows: bool = False
    """The command takes `--plain` and `--no-wait`."""
    dialog: Dialog | None = None
    errors: Mapping[int, str] = field(default_factory=dict)
    """The meaning of each status that only this route has."""

    @property
    def method(self) -> str:
        return self.route.split()[0]

    @property
    def path(self) -> str:
        return self.route.split()[1]

    @cached_property
    def fields(self) -> list[Input]:
        """The inputs, completed from the request's types."""
        return [each.typed_as(self.request.model_fields[each.name]) for each in self.inputs]

    @cached_property
    def answer(self) -> type[Answer[T]]:
        return Answer[self.result]  # type: ignore[name-defined]

    def parse(self, typed: Mapping[str, Any], *, as_flags: bool = False) -> R:
        """The request for what a person has typed. An input that is None takes its default."""
        inputs = {each.name: each for each in self.fields}

        def shown(name: str) -> str:
            if not as_flags or name not in inputs:
                return name
            return inputs[name].metavar.rstrip(".") if inputs[name].argument else inputs[name].flag

        given = {
            name: inputs[name].read(value) if name in inputs else value
            for name, value in typed.items()
            if value is not None or name not in inputs
        }
        return checked(self.request, given, shown)
