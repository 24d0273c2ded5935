"""The five views: their columns, their rows, and which of those the server's problems concern."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from llmgw.cli.console.fleet import Fleet, Row, Tone
from llmgw.cli.console.link import Json
from llmgw.cli.output import ago
from llmgw.cli.placement_text import serving, where
from llmgw.cli.progress import shown_state
from llmgw.util.readable import count, few, format_moment, format_power, format_size, naturally

SEVERITY_TONES: dict[str, Tone] = {"critical": "bad", "warning": "warn"}
_HOLDER_TONES: dict[str, Tone] = {"slurm": "lent", "held": "held"}
_BAR = 10


def _joined(*parts: object) -> str:
    return "; ".join(str(part) for part in parts if part)


def _claim(claim: Json) -> str:
    return ": ".join(filter(None, (claim["owner"], claim["reason"])))


def _claim_in_full(claim: Json) -> str:
    ends = f"deadline {format_moment(claim['deadline'])}" if claim["deadline"] else ""
    return _joined(
        f"{claim['effect']} for {_claim(claim)}", f"by {claim['author']} {ago(claim['since'])}", ends
    )


def _faults(node: Json) -> Iterator[str]:
    if node["state"] in ("unreachable", "lost"):
        yield f"last heard {ago(node['seen_at'])}"
    yield from (claim["reason"] for claim in node["claims"] if claim["owner"] == "health")
    yield from (f"GPU {gpu['index']}: {gpu['unusable']}" for gpu in node["gpus"] if gpu["unusable"])
    for name, engine in node["engines"].items():
        if engine["state"] == "failed":
            yield f"{name} failed: {engine['detail']}"


def _nodes(fleet: Fleet) -> Iterator[Row]:
    for node in sorted(fleet.nodes, key=lambda each: naturally(each["id"])):
        notes, claims = list(_faults(node)), [c for c in node["claims"] if c["owner"] != "health"]
        classes = Counter(gpu["gpu_class"] or gpu["name"] or "GPU" for gpu in node["gpus"])
        gpus = ", ".join(f"{number} x {name}" for name, number in classes.items())
        place = " ".join(each for each in node["domains"] if each.startswith(("rack:", "pdu:")))
        engines = (
            f"{name} {e['version'] if e['state'] == 'ready' else e['state']}"
            for name, e in node["engines"].items()
        )
        about = [
            f"{node['id']} is {node['status']}, in {', '.join(node['domains']) or 'no known location'}",
            *notes,
            *map(_claim_in_full, claims),
            f"Replicas: {', '.join(node['replicas']) or 'none'}",
            _joined(node["address"], count(node["cpus"], "CPU"), format_size(node["memory"]), gpus, *engines),
            f"Release: {node['release']}",
            f"Labels: {' '.join(map('='.join, node['labels'].items())) or 'none'}",
        ]
        cells = [
            node["id"],
            node["status"],
            place,
            gpus,
            len(node["replicas"]),
            _joined(*notes, *map(_claim, claims)),
        ]
        yield Row("node", node["id"], cells, about, node, _HOLDER_TONES.get(node["holder"], ""))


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
    return Row("replica", replica["id"], cells, about, replica, "warn" if wrong else "quiet")


def _models(fleet: Fleet) -> Iterator[Row]:
    for model in fleet.models:
        source = model["source"] or " ".join(model["endpoints"])
        aliases = f"also called {', '.join(model['aliases'])}" if model["aliases"] else ""
        about = [
            _joined(f"{model['name']} is {model['state']}", model["detail"]),
            _joined(f"Version {model['version']}", source, aliases),
        ]
        cells = [model["name"], model["state"], serving(model), model["detail"] or source]
        yield Row("model", model["name"], cells, about, model)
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
    for each in sorted(fleet.domains, key=lambda d: (d["domain"].startswith("pdu:"), naturally(d["domain"]))):
        hold, draw, cap = each["hold"], each["draw"], each["cap"]
        held = hold and hold["state"] + (f": {hold['reason']}" if hold["reason"] else "")
        powers = ("declared", "derived", "measured", "usable", "cap")
        about = [
            f"{each['domain']} counts {format_power(draw)}",
            ", ".join(f"{name} {format_power(each[name])}" for name in powers if each[name] is not None),
            *([_joined(held, f"by {hold['author']} {ago(hold['since'])}")] if hold else []),
            *([_HOLD_NOTES[hold["state"]]] if hold and hold["state"] in _HOLD_NOTES else []),
            *([f"+ The draw of {few(each['unknown'], 3)} is known only in part"] if each["unknown"] else []),
            f"Nodes: {', '.join(each['nodes'])}",
        ]
        drawn = format_power(draw) + ("+" if each["unknown"] else "")
        cells = [
            each["domain"],
            len(each["nodes"]),
            drawn,
            cap and format_power(cap),
            _gauge(draw, cap),
            held,
        ]
        yield Row("domain", each["domain"], cells, about, each, "held" if hold else "")


def _slurm(fleet: Fleet) -> Iterator[Row]:
    for each in [*fleet.slurm["machines"], *fleet.slurm["nodes"]]:
        phase = each.get("phase")
        tone: Tone = "lent" if phase in ("lending", "lent", "reclaiming") else ""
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
        yield Row("member" if phase else "machine", each["node"], cells, about, each, tone)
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
        tone: Tone = "warn" if state == "failed" else "" if state == "running" else "quiet"
        began = f"{each['id']}: {state}; started by {each['author']} {ago(each['started_at'])}"
        cells = [each["id"], state, ago(each["started_at"]), each["author"], step]
        yield Row("operation", each["id"], cells, [began, each["step"], *each["notes"]], each, tone)


@dataclass(frozen=True)
class View:
    """One tab of the console."""

    name: str
    about: str
    """Which of the server's problems concern its rows."""
    columns: tuple[str, ...]
    plain_rows: Callable[[Fleet], Iterator[Row]]
    empty: str
    keys: str
    """Of its actions."""

    def rows(self, fleet: Fleet) -> Iterator[Row]:
        """A row that problems name takes the tone of the worst, and tells them after its first line."""
        problems = defaultdict(list)
        for problem in fleet.problems:
            for name in problem["names"] if problem["about"] == self.about else ():
                problems[name].append(problem)
        for row in self.plain_rows(fleet):
            if row.kind not in ("replica", "schedule") and (own := problems.get(row.name)):
                told = [line for each in own for line in (each["what"], f"Fix: {each['fix']}")]
                about = [*row.about[:1], *told, *row.about[1:]]
                yield replace(row, about=about, tone=SEVERITY_TONES[own[0]["severity"]], in_trouble=True)
            else:
                yield row


VIEWS = (
    View(
        "Nodes",
        "node",
        ("NODE", "STATE", "LOCATION", "GPUS", "REPL", "NOTES"),
        _nodes,
        "No node has joined; add one with `llmgw node add USER@ADDRESS`.",
        "cudehlr",
    ),
    View(
        "Models",
        "model",
        ("MODEL", "STATE", "SERVING", "DETAIL"),
        _models,
        "No models; add some with `llmgw ctl apply -f models.yaml`.",
        "st",
    ),
    View(
        "Facility",
        "domain",
        ("DOMAIN", "NODES", "DRAW", "CAP", "LOAD", "HOLD"),
        _domains,
        "No node has a location; give one with e in Nodes.",
        "hx",
    ),
    View(
        "Slurm",
        "slurm",
        ("NODE", "PHASE", "REPL", "JOBS", "IN SLURM", "DETAIL"),
        _slurm,
        "Slurm is off; turn it on with `llmgw ctl slurm enable`.",
        "lr",
    ),
    View(
        "Operations",
        "operation",
        ("OPERATION", "STATE", "STARTED", "BY", "STEP"),
        _operations,
        "No operations.",
        "",
    ),
)
