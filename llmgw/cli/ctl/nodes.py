"""The machines."""

from collections import Counter
from typing import Annotated, Any

import typer

from llmgw.cli.backup import mention_restore
from llmgw.cli.output import ago, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_size


def _claims(node: dict[str, Any]) -> list[str]:
    return [
        f"{c['effect']} by {c['owner']}" + (f": {c['reason']}" if c["reason"] else "") for c in node["claims"]
    ]


def _row(node: dict[str, Any]) -> list[object]:
    gpus = Counter(gpu["gpu_class"] or gpu["name"] or "unknown" for gpu in node["gpus"])
    # That a node with no GPU lacks the engines for GPUs is no news.
    engines = [(name, e) for name, e in node["engines"].items() if gpus or e["state"] != "unsupported"]
    notes = _claims(node)
    notes += [f"GPU {gpu['index']}: {gpu['unusable']}" for gpu in node["gpus"] if gpu["unusable"]]
    notes += [
        f"{name}: {engine['detail']}"
        for name, engine in engines
        if engine["state"] in ("failed", "unsupported")
    ]
    return [
        node["id"],
        node["status"],
        " ".join(node["domains"]),
        node["address"],
        node["cpus"],
        format_size(node["memory"]),
        ", ".join(f"{count} x {kind}" for kind, count in gpus.items()),
        ", ".join(name if e["state"] == "ready" else f"{name} ({e['state']})" for name, e in engines),
        len(node["replicas"]),
        node["release"],
        ago(node["seen_at"]),
        "; ".join(notes),
    ]


@command()
def nodes(
    session: Session,
    domain: Annotated[
        str | None, typer.Option(metavar="KIND:NAME", help="Only those in, say, rack:r1.")
    ] = None,
) -> None:
    """List the nodes."""
    server = session.client
    found = server.get("/nodes", domain=domain)
    mention_restore(server)
    if session.as_json:
        show_json(found)
        return
    show_table(
        [
            "NODE",
            "STATE",
            "LOCATION",
            "ADDRESS",
            "CPUS",
            "MEMORY",
            "GPUS",
            "ENGINES",
            "REPLICAS",
            "RELEASE",
            "SEEN",
            "NOTES",
        ],
        map(_row, found),
        empty="No node has joined; add one with `llmgw node add USER@ADDRESS`.",
    )
