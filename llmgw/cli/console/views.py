"""The five views: their columns, their rows, and what in them is wrong."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llmgw.cli.console.fleet import Fleet, Row, Tone, count
from llmgw.cli.console.link import Json
from llmgw.cli.follow import shown_state
from llmgw.cli.output import ago
from llmgw.cli.placement_text import where
from llmgw.util.readable import few, format_moment, format_power, format_size

_TOLD_ELSEWHERE = ("InstallEngine", "Replica", "DrainNode", "HoldDomain")
"""Their nodes, models and domains say whether anything is still wrong."""
_BAR = 10


def _naturally(name: str) -> list[str]:
    """So that r2 comes before r10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", name)]


def _joined(*parts: object) -> str:
    return "; ".join(str(part) for part in parts if part)


def _claim(claim: Json) -> str:
    return ": ".join(filter(None, (claim["owner"], claim["reason"])))


def _claim_in_full(claim: Json) -> str:
    ends = f"deadline {format_moment(claim['deadline'])}" if claim["deadline"] else ""
    return _joined(
        f"{claim['effect']} for {_claim(claim)}", f"by {claim['author']} {ago(claim['since'])}", ends
    )


def _faults(node: Json) -> Iterator[tuple[Tone, str]]:
    if node["state"] in ("unreachable", "lost"):
        yield "bad", node["state"]
    yield from (("bad", f"unhealthy: {c['reason']}") for c in node["claims"] if c["owner"] == "health")
    yield from (("warn", f"GPU {g['index']}: {g['unusable']}") for g in node["gpus"] if g["unusable"])
    for name, engine in node["engines"].items():
        if engine["state"] == "failed":
            yield "warn", f"{name} failed: {engine['detail']}"


def _nodes(fleet: Fleet) -> Iterator[Row]:
    for node in sorted(fleet.nodes, key=lambda each: _naturally(each["id"])):
        faults, claims = list(_faults(node)), [c for c in node["claims"] if c["owner"] != "health"]
        usual: Tone = "lent" if any(c["owner"] == "slurm" for c in claims) else "held" if claims else ""
        tone, trouble = faults[0] if faults else (usual, "")
        classes = Counter(gpu["gpu_class"] or gpu["name"] or "GPU" for gpu in node["gpus"])
        gpus = ", ".join(f"{number} x {name}" for name, number in classes.items())
        place = " ".join(each for each in node["domains"] if each.startswith(("rack:", "pdu:")))
        notes = [f"last heard {ago(node['seen_at'])}" if w == node["state"] else w for _, w in faults]
        engines = (
            f"{name} {e['version'] if e['state'] == 'ready' else e['state']}"
            for name, e in node["engines"].items()
        )
        about = [
            f"{node['id']} is {node['state']}, in {', '.join(node['domains']) or 'no known location'}",
            *notes,
            *map(_claim_in_full, claims),
            f"Replicas: {', '.join(node['replicas']) or 'none'}",
            _joined(node["address"], count(node["cpus"], "CPU"), format_size(node["memory"]), gpus, *engines),
            f"Release: {node['release']}",
            f"Labels: {' '.join(map('='.join, node['labels'].items())) or 'none'}",
        ]
        cells = [
            node["id"],
            node["state"],
            place,
            gpus,
            len(node["replicas"]),
            _joined(*notes, *map(_claim, claims)),
        ]
        yield Row("node", node["id"], cells, about, node, tone, trouble)


def _replica(replica: Json) -> Row:
    state, place = replica["state"], where(replica["shards"])
    wrong = state in ("failed", "unreachable", "restarting")
    ended = f"exit code {replica['exit_code']}" if replica["exit_code"] is not None else ""
    about = [
        _joined(f"{replica['id']} of {replica['model']} is {state} on {place}", replica["detail"]),
        _joined(f"Created {ago(replica['created_at'])}", count(replica["restarts"], "restart"), ended),
        *replica["log_tail"].splitlines()[-10:],
    ]
    cells: list[object] = [f"└ {replica['id']}", state, "", _joined(place, replica["detail"])]
    return Row("replica", replica["id"], cells, about, replica, "warn" if wrong else "quiet", state * wrong)


def _models(fleet: Fleet) -> Iterator[Row]:
    for model in fleet.models:
        wrong = model["state"] in ("failed", "unplaced")
        tone: Tone = "" if not wrong else "warn" if model["serving"] else "bad"
        serving = None if model["endpoints"] else f"{model['serving']}/{model['replicas']}"
        serving = "{} ({}-{})".format(serving, *model["range"]) if model["range"] else serving
        source = model["source"] or " ".join(model["endpoints"])
        aliases = f"also called {', '.join(model['aliases'])}" if model["aliases"] else ""
        about = [
            _joined(f"{model['name']} is {model['state']}", model["detail"]),
            _joined(f"Version {model['version']}", source, aliases),
        ]
        cells = [model["name"], model["state"], serving, model["detail"] or source]
        trouble = _joined(model["state"], model["detail"]) * wrong
        yield Row("model", model["name"], cells, about, model, tone, trouble)
        yield from (_replica(each) for each in fleet.replicas if each["model"] == model["name"])


def _gauge(draw: float, cap: float | None) -> str:
    if not cap:
        return ""
    full = min(_BAR, round(draw / cap * _BAR))
    return f"{'■' * full}{'·' * (_BAR - full)} {draw / cap:4.0%}"


_HOLD_NOTES = {
    "empty": "No engine or job is left: safe to power off",
    "relabelled": "Do not power it off: nodes left it by a change of labels, and may be serving there",
}


def _domains(fleet: Fleet) -> Iterator[Row]:
    for each in sorted(
        fleet.domains, key=lambda d: (d["domain"].startswith("pdu:"), _naturally(d["domain"]))
    ):
        hold, draw, cap = each["hold"], each["draw"], each["cap"]
        over = each["usable"] is not None and round(draw - each["usable"], 3) > 0
        tone: Tone = ("bad" if draw > cap else "warn") if over else "held" if hold else ""
        trouble = "" if not over else "over its power cap" if draw > cap else "inside its power margin"
        held = hold and hold["state"] + (f": {hold['reason']}" if hold["reason"] else "")
        powers = ("declared", "derived", "measured", "usable", "cap")
        about = [
            _joined(f"{each['domain']} counts {format_power(draw)}", trouble),
            ", ".join(f"{name} {format_power(each[name])}" for name in powers if each[name] is not None),
            *([_joined(held, f"by {hold['author']} {ago(hold['since'])}")] if hold else []),
            *([_HOLD_NOTES[hold["state"]]] if hold and hold["state"] in _HOLD_NOTES else []),
            *([f"+ The draw of {few(each['unknown'], 3)} is known only in part"] if each["unknown"] else []),
            f"Nodes: {', '.join(each['nodes'])}",
        ]
        drawn = format_power(draw) + "+" * bool(each["unknown"])
        cells = [
            each["domain"],
            len(each["nodes"]),
            drawn,
            cap and format_power(cap),
            _gauge(draw, cap),
            held,
        ]
        yield Row("domain", each["domain"], cells, about, each, tone, trouble)


def _slurm(fleet: Fleet) -> Iterator[Row]:
    for each in [*fleet.slurm["machines"], *fleet.slurm["nodes"]]:
        phase = each.get("phase")
        usual: Tone = "lent" if phase in ("lending", "lent", "reclaiming") else ""
        stops = f"ends by {format_moment(each['stops_by'])}" if each.get("stops_by") else ""
        daemons = ", ".join(
            f"{name.removesuffix('.service')} {state}" for name, state in each["daemons"].items()
        )
        about = [
            _joined(each["error"], each["detail"], stops),
            *each["notes"],
            f"Daemons: {daemons or 'none reported'}",
        ]
        jobs = "?" if phase and each["jobs"] is None else each.get("jobs")
        cells = [each["node"], phase, each.get("replicas"), jobs, each.get("slurm_state"), about[0]]
        tone = "warn" if each["error"] else usual
        yield Row("member" if phase else "machine", each["node"], cells, about, each, tone, each["error"])
    for each in fleet.schedules:
        window = f"{each['days']} {each['opens']} to {each['closes']} {each['zone']}"
        edge = f"{'Closes' if each['is_open'] else 'Opens'} at {format_moment(each['next_edge'])}"
        about = [
            f"{each['name']}: {window}",
            _joined(edge, each["detail"]),
            f"Nodes: {', '.join(each['nodes'])}",
        ]
        cells = [f"schedule/{each['name']}", "open" if each["is_open"] else "closed", "", "", "", window]
        yield Row("schedule", each["name"], cells, about, each, "lent" if each["is_open"] else "quiet")


def _operations(fleet: Fleet) -> Iterator[Row]:
    order = {"failed": 0, "running": 1, "done": 2}
    for each in sorted(fleet.operations, key=lambda op: (order[op["state"]], -op["started_at"], op["id"])):
        state, step = shown_state(each), each["step"].partition("\n")[0]
        trouble = f"failed: {step}" * (state == "failed" and each["kind"] not in _TOLD_ELSEWHERE)
        trouble = trouble or "waits for an answer" * (state == "running" and bool(each["question"]))
        tone: Tone = "warn" if trouble or state == "failed" else "quiet" if state == "done" else ""
        began = f"{each['id']}: {state}; started by {each['author']} {ago(each['started_at'])}"
        cells = [each["id"], state, ago(each["started_at"]), each["author"], step]
        yield Row("operation", each["id"], cells, [began, each["step"], *each["notes"]], each, tone, trouble)


@dataclass(frozen=True)
class View:
    name: str
    columns: tuple[str, ...]
    rows: Callable[[Fleet], Iterator[Row]]
    empty: str
    keys: str
    """Of its actions."""


VIEWS = (
    View(
        "Nodes",
        ("NODE", "STATE", "LOCATION", "GPUS", "REPL", "NOTES"),
        _nodes,
        "No node has joined; add one with `llmgw node add USER@ADDRESS`.",
        "cudehlr",
    ),
    View(
        "Models",
        ("MODEL", "STATE", "SERVING", "DETAIL"),
        _models,
        "No models; add some with `llmgw ctl apply -f models.yaml`.",
        "st",
    ),
    View(
        "Facility",
        ("DOMAIN", "NODES", "DRAW", "CAP", "LOAD", "HOLD"),
        _domains,
        "No node has a location; give one with e in Nodes.",
        "hx",
    ),
    View(
        "Slurm",
        ("NODE", "PHASE", "REPL", "JOBS", "IN SLURM", "DETAIL"),
        _slurm,
        "Slurm is off; turn it on with `llmgw ctl slurm enable`.",
        "lr",
    ),
    View("Operations", ("OPERATION", "STATE", "STARTED", "BY", "STEP"), _operations, "No operations.", ""),
)


def of_the_cluster(fleet: Fleet) -> Iterator[tuple[Tone, str]]:
    """The problems that belong to no row."""
    if fleet.restore["waiting"]:
        yield "bad", fleet.restore["summary"]
    if fleet.models and not fleet.load["known"]:
        if fleet.load["gateways"]:
            yield "warn", "a gateway is silent"
        else:
            yield "bad", "no gateway is heard, so clients may get no answer"


def problems(rows: list[Row]) -> list[tuple[Tone, str]]:
    """Rows with the same trouble are one problem, so that a dead switch does not fill the screen."""
    alike: dict[tuple[Tone, str], list[str]] = {}
    for row in rows:
        if row.trouble:
            alike.setdefault((row.tone, row.trouble), []).append(row.name)
    return [(tone, f"{few(names, 3)}: {trouble}") for (tone, trouble), names in alike.items()]
