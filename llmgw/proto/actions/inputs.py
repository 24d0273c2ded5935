"""The fields of a request as a person gives them: in a form, or on the command line."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from llmgw.proto.accounts import Role
from llmgw.util import host_lists
from llmgw.util.errors import BadInput

M = TypeVar("M", bound=BaseModel)
Kind = Literal["text", "area", "password", "number", "check", "select", "nodes", "list", "lines", "pairs"]
_KINDS: dict[object, Kind] = {bool: "check", int: "number", Literal: "select", list: "list", dict: "pairs"}


@dataclass(frozen=True)
class Input:
    """How one field of a request is asked for."""

    name: str
    label: str = ""
    hint: str = ""
    example: str = ""
    """Shown in an empty field."""
    kind: Kind = "text"
    """An action takes it from the field's type, unless it is given here. So too `options` and `required`."""
    options: Sequence[str] = ()
    required: bool = False
    fixed: bool = False
    """The page that opens the dashboard's dialog gives it, so the dialog does not ask."""
    half: bool = False
    """It takes half a line of a dialog."""
    role: Role = "user"
    """The least that the dashboard shows it to."""
    argument: bool = False
    """On the command line it is an argument, and not an option."""
    metavar: str = ""
    option: str = ""
    """Where that is not its name with dashes."""

    @property
    def flag(self) -> str:
        return self.option or "--" + self.name.replace("_", "-")

    def typed_as(self, field: FieldInfo) -> "Input":
        annotation = _bare(field.annotation)
        kind = self.kind
        if kind == "text":
            kind = _KINDS.get(get_origin(annotation) or annotation, "text")
        options = self.options or (get_args(annotation) if kind == "select" else ())
        return replace(self, kind=kind, options=options, required=field.is_required())

    def read(self, given: object) -> object:
        """Turns what was typed into what the request takes. An option that is repeated gives a list of texts."""
        if self.kind == "lines" and isinstance(given, str):
            return [line for line in given.splitlines() if line.strip()]
        if self.kind not in ("nodes", "list", "pairs"):
            return given
        text = ",".join(given) if isinstance(given, list) else str(given)
        if self.kind == "nodes":
            return host_lists.expand(text)
        items = [item.strip() for item in text.split(",") if item.strip()]
        if self.kind == "list":
            return list(dict.fromkeys(items))
        if not all("=" in item for item in items):
            raise BadInput(f"{self.flag} takes {self.metavar}")
        return dict(item.split("=", 1) for item in items)


def _bare(annotation: Any) -> Any:
    """Without `| None` and `Annotated`."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(next(each for each in get_args(annotation) if each is not NoneType))
    return annotation


def checked(model: type[M], given: Mapping[str, object], shown: Callable[[str], str] = str) -> M:
    """`shown` gives the name by which the person knows a field. No value is quoted, since it may be a secret."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problems = []
        for found in error.errors()[:5]:
            where = [shown(str(name)) for name in found["loc"][:1]]
            problems.append(": ".join([*where, found["msg"].removeprefix("Value error, ")]))
        raise BadInput("; ".join(problems)) from None


NODES = Input(
    "nodes",
    "Nodes",
    "Names, or a host list such as gpu[01-08].",
    kind="nodes",
    argument=True,
    metavar="NODE...",
)
REASON = Input("reason", "Reason", "Shown to whoever wonders why.")
GRACE = Input(
    "grace",
    "Grace",
    "Such as 10m. Then a replica with nowhere to go is stopped, down to keep_serving.",
    example="drain_grace, if set",
    half=True,
    metavar="DURATION",
)
DEADLINE = Input(
    "deadline",
    "Deadline",
    "Such as 2h. Then all that is left is stopped.",
    example="none",
    half=True,
    metavar="DURATION",
)
