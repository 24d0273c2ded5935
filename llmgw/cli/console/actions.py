"""What an operator can change: each action's fields, its request, and its dry run in words."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from llmgw.cli.client import segment
from llmgw.cli.console.fleet import Row, Tone
from llmgw.cli.console.link import Json, Link
from llmgw.cli.placement_text import where
from llmgw.proto.names import LOCATION_PREFIX, LOCATIONS
from llmgw.util.errors import BadInput
from llmgw.util.readable import count, few, format_moment

Values = Mapping[str, str | bool]


@dataclass(frozen=True)
class Field:
    name: str
    value: str | bool = ""
    hint: str = ""


def _given(values: Values) -> Json:
    return {name: value for name, value in values.items() if value != ""}


@dataclass(frozen=True)
class Action:
    title: str
    about: str
    path: str
    fields: tuple[Field, ...] = ()
    body: Callable[[Values], Json] = _given
    takes_dry_run: bool = False
    """Otherwise its dry run has a route of its own."""

    async def send(self, link: Link, values: Values, *, dry: bool) -> Json:
        path, body = self.path, self.body(values)
        if dry:
            path, body = (path, body | {"dry_run": True}) if self.takes_dry_run else (f"/dry-run{path}", body)
        answer: Json = await link.post(path, body)
        return answer


_REASON = Field("reason", hint="shown to whoever wonders why")
_GRACE = Field("grace", hint="such as 10m: then stop what has nowhere to go")
_DEADLINE = Field("deadline", hint="such as 1h: then stop everything")


def _of_node(row: Row, verb: str) -> str:
    return f"/nodes/{segment(row.name)}/{verb}"


def _cordon(row: Row) -> Action:
    about = "Nothing new is placed there. What runs there stays."
    return Action(f"Cordon {row.name}", about, _of_node(row, "cordon"), (_REASON,))


def _uncordon(row: Row) -> Action:
    about = "Ends a cordon or a drain. Holds and other owners' claims stay."
    return Action(f"Uncordon {row.name}", about, _of_node(row, "uncordon"))


def _drain(row: Row) -> Action:
    about, fields = (
        "Moves its replicas away, and keeps it empty until it is uncordoned.",
        (_REASON, _GRACE, _DEADLINE),
    )
    return Action(f"Drain {row.name}", about, _of_node(row, "drain"), fields, takes_dry_run=True)


def _locate(row: Row) -> Action:
    now = {kind: row.item["labels"].get(LOCATION_PREFIX + kind, "") for kind in LOCATIONS}

    def body(values: Values) -> Json:
        changed = {LOCATION_PREFIX + kind: value for kind, value in values.items() if value != now[kind]}
        if not changed:
            raise BadInput("change a field first")
        return {"set": _given(changed), "remove": [key for key, value in changed.items() if not value]}

    fields = tuple(Field(kind, value, "two feeds are p1,p2" * (kind == "pdu")) for kind, value in now.items())
    about = "An emptied field removes its label."
    return Action(f"Set the location of {row.name}", about, _of_node(row, "labels"), fields, body)


def _hold(row: Row) -> Action:
    racks = (each for each in row.item.get("domains", ()) if each.startswith("rack:"))
    domain = Field(
        "domain", row.name if row.kind == "domain" else next(racks, ""), "such as rack:r1 or pdu:p2"
    )
    fields = (domain, _REASON, Field("drain", False, "also move its replicas away"), _GRACE, _DEADLINE)
    about = "Nothing new is placed there until it is released."
    return Action("Hold a domain", about, "/facility/hold", fields, takes_dry_run=True)


def _release(row: Row) -> Action:
    about = "Ends the hold. Other claims on its nodes stay."
    return Action(f"Release {row.name}", about, "/facility/release", body=lambda _: {"domain": row.name})


def _nodes_of(row: Row) -> Field:
    return Field("nodes", " ".join(row.item["nodes"]) if row.kind == "schedule" else row.name, "one or more")


def _with_nodes(values: Values) -> Json:
    return _given(values) | {"nodes": str(values["nodes"]).replace(",", " ").split()}


def _lend(row: Row) -> Action:
    fields = (_nodes_of(row), Field("force", False, "even below a model's keep_serving"), _GRACE, _DEADLINE)
    about = "Moves their replicas away, and then lets Slurm use them."
    return Action("Lend to Slurm", about, "/slurm/lend", fields, _with_nodes, takes_dry_run=True)


def _reclaim(row: Row) -> Action:
    fields = (_nodes_of(row), Field("deadline", hint="such as 1h: then requeue the jobs that are left"))
    about = "Slurm starts nothing more there. Each comes back after its last job."
    return Action("Reclaim from Slurm", about, "/slurm/reclaim", fields, _with_nodes)


def _scale(row: Row) -> Action:
    model = row.item.get("model", row.name)

    def body(values: Values) -> Json:
        if not ((number := str(values["replicas"])).isascii() and number.isdigit()):
            raise BadInput("replicas must be a whole number, 0 or more")
        return {"model": model, "replicas": int(number)}

    fields = (Field("replicas", str(row.item.get("replicas", ""))),)
    return Action(f"Scale {model}", "Sets a fixed number of replicas.", "/scale", fields, body)


ACTIONS: dict[str, tuple[str, Callable[[Row], Action]]] = {
    "c": ("cordon", _cordon),
    "u": ("uncordon", _uncordon),
    "d": ("drain", _drain),
    "e": ("location", _locate),
    "h": ("hold", _hold),
    "x": ("release", _release),
    "l": ("lend", _lend),
    "r": ("reclaim", _reclaim),
    "s": ("scale", _scale),
}


def _move(move: Json) -> tuple[Tone, str]:
    words = f"{move['action']} {move['replica'] or move['model']}"
    words += f" from {where(move['leaves'])}" * bool(move["leaves"])
    words += f" {'to' if move['leaves'] else 'on'} {where(move['goes_to'])}" * bool(move["goes_to"])
    words += f", stopped at {format_moment(move['at'])}" if move["at"] else ""
    harms = move["at"] or move["action"] in ("stop", "unplaced", "blocked")
    return "warn" if harms else "", f"{words}: {move['reason']}"


def refusals(answer: Json) -> list[str]:
    return [f"{node} is not lent: {why}" for node, why in answer.get("refused", {}).items()]


def forecast(answer: Json) -> Iterator[tuple[Tone, str]]:
    """Harm comes first, since a long list scrolls."""
    yield from (("bad", each) for each in refusals(answer))
    if nodes := answer.get("nodes") or answer.get("lent"):
        yield "", f"Covers {count(len(nodes), 'node')}: {few(nodes, 6)}"
    yield from (("", note) for note in answer.get("notes", ()))
    if answer.get("deadline"):
        yield "warn", f"Whatever is left at {format_moment(answer['deadline'])} is stopped."
    yield from sorted(map(_move, answer["moves"]), key=lambda each: not each[0])
    if not answer["moves"]:
        yield "", "No replica would move."
