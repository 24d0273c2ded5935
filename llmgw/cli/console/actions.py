"""The actions that the console has keys for, filled in from the row under the cursor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel

from llmgw.cli.console.fleet import Row, Tone
from llmgw.cli.placement_text import where
from llmgw.proto.actions import maintenance, models, slurm
from llmgw.proto.actions.action import Action, Answer
from llmgw.proto.actions.inputs import Input
from llmgw.proto.insight import Move
from llmgw.proto.names import LOCATION_PREFIX, LOCATIONS
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_moment

Values = Mapping[str, str | bool]


@dataclass(frozen=True)
class Form:
    """What a dialog asks for, and how that becomes its action's request."""

    action: Action[Any, Any]
    title: str
    fields: Sequence[Input]
    values: Mapping[str, str]
    """What the fields hold at first."""
    request: Callable[[Values], BaseModel]


def _form(action: Action[Any, Any], title: str, fixed: Mapping[str, str] = {}, **values: str) -> Form:
    """It asks for each of the action's fields that is not `fixed`."""

    def request(typed: Values) -> BaseModel:
        parsed: BaseModel = action.parse({name: value or None for name, value in typed.items()} | dict(fixed))
        return parsed

    return Form(action, title, [each for each in action.fields if each.name not in fixed], values, request)


def _of_node(action: Action[Any, Any]) -> Callable[[Row], Form]:
    return lambda row: _form(action, f"{action.name.capitalize()} {row.name}", {"nodes": row.name})


def _locate(row: Row) -> Form:
    now = {kind: row.item["labels"].get(LOCATION_PREFIX + kind, "") for kind in LOCATIONS}

    def request(typed: Values) -> BaseModel:
        changes = [
            f"{LOCATION_PREFIX}{kind}={value}" if value else f"{LOCATION_PREFIX}{kind}-"
            for kind, value in typed.items()
            if value != now[kind]
        ]
        if not changes:
            raise BadInput("change a field first")
        return maintenance.LABEL.parse({"nodes": row.name, **maintenance.label_changes(changes)})

    fields = [Input(kind, hint="two feeds are p1,p2" if kind == "pdu" else "") for kind in LOCATIONS]
    action = replace(maintenance.LABEL, about="An emptied field removes its label.")
    return Form(action, f"Set the location of {row.name}", fields, now, request)


def _hold(row: Row) -> Form:
    racks = (each for each in row.item.get("domains", ()) if each.startswith("rack:"))
    return _form(
        maintenance.HOLD, "Hold a domain", domain=row.name if row.kind == "domain" else next(racks, "")
    )


def _nodes(row: Row) -> str:
    return " ".join(row.item["nodes"]) if row.kind == "schedule" else row.name


def _scale(row: Row) -> Form:
    model = row.item.get("model", row.name)
    return _form(models.SCALE, f"Scale {model}", {"model": model}, replicas=str(row.item.get("replicas", "")))


ACTIONS: dict[str, tuple[str, Callable[[Row], Form]]] = {
    "c": ("cordon", _of_node(maintenance.CORDON)),
    "u": ("uncordon", _of_node(maintenance.UNCORDON)),
    "d": ("drain", _of_node(maintenance.DRAIN)),
    "e": ("location", _locate),
    "h": ("hold", _hold),
    "x": ("release", lambda row: _form(maintenance.RELEASE, f"Release {row.name}", {"domain": row.name})),
    "l": ("lend", lambda row: _form(slurm.LEND, "Lend to Slurm", nodes=_nodes(row))),
    "r": ("reclaim", lambda row: _form(slurm.RECLAIM, "Reclaim from Slurm", nodes=_nodes(row))),
    "s": ("scale", _scale),
}


def _move(move: Move) -> tuple[Tone, str]:
    words = f"{move.action} {move.replica or move.model}"
    if move.leaves:
        words += f" from {where(map(dict, move.leaves))}"
    if move.goes_to:
        words += f" {'to' if move.leaves else 'on'} {where(map(dict, move.goes_to))}"
    if move.at:
        words += f", stopped at {format_moment(move.at)}"
    harms = move.at or move.is_shortfall
    return "warn" if harms else "", f"{words}: {move.reason}"


def forecast(answer: Answer[Any]) -> Iterator[tuple[Tone, str]]:
    """Harm comes first, since a long list scrolls."""
    yield from (("bad", each) for each in answer.refusals)
    yield "", answer.summary
    yield from (("warn", each) for each in answer.warnings)
    yield from (("", each) for each in answer.details)
    yield from sorted(map(_move, answer.moves or ()), key=lambda each: not each[0])
    if not answer.moves:
        yield "", "No replica would move."
