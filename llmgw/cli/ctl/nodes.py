"""The machines."""

from collections import Counter
from typing import Annotated, Any

import typer

from llmgw.cli.backup import mention_restore
from llmgw.cli.output import ago, one_line, show
from llmgw.cli.session import Session, command
from llmgw.util import host_lists
from llmgw.util.errors import NotFound, did_you_mean
from llmgw.util.readable import count, format_size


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
        ", ".join(f"{number} x {kind}" for kind, number in gpus.items()),
        ", ".join(name if e["state"] == "ready" else f"{name} ({e['state']})" for name, e in engines),
        len(node["replicas"]),
        node["release"],
        ago(node["seen_at"]),
        "; ".join(notes),
    ]


def _named(found: list[dict[str, Any]], names: list[str]) -> list[dict[str, Any]]:
    by_id, wanted = {node["id"]: node for node in found}, host_lists.expand(",".join(names))
    for name in wanted:
        if name not in by_id:
            raise NotFound(
                f"there is no node {name!r}{did_you_mean(name, by_id)}; `llmgw ctl nodes` lists them"
            )
    return [by_id[name] for name in wanted]


def _gpu(gpu: dict[str, Any]) -> str:
    parts = [gpu["name"], format_size(gpu["memory"]) if gpu["memory"] else None, gpu["uuid"]]
    return ", ".join(filter(None, parts)) + (f"; unusable: {gpu['unusable']}" if gpu["unusable"] else "")


def _engine(name: str, engine: dict[str, Any]) -> str:
    which = " ".join(filter(None, (name, engine["version"], engine["build"])))
    return f"{which}: {engine['state']}" + (f", {engine['detail']}" if engine["detail"] else "")


def _in_detail(node: dict[str, Any]) -> str:
    driver, cuda = node.get("driver_version"), node.get("cuda_version")
    facts = [
        ("Node", node["id"]),
        ("State", f"{node['status']}, last heard {ago(node['seen_at'])}"),
        *(("Claim", claim) for claim in _claims(node)),
        ("Address", node["address"]),
        ("Location", " ".join(node["domains"])),
        ("Labels", " ".join(f"{key}={value}" for key, value in node["labels"].items())),
        ("Release", node["release"]),
        ("Kernel", node.get("kernel")),
        ("Driver", f"{driver}, for CUDA up to {cuda}" if driver and cuda else driver),
        ("Hardware", f"{count(node['cpus'], 'CPU')}, {format_size(node['memory'])}"),
        ("Fabrics", " ".join(node["fabrics"])),
        *((f"GPU {gpu['index']}", _gpu(gpu)) for gpu in node["gpus"]),
        *(("Engine", _engine(name, engine)) for name, engine in node["engines"].items()),
        ("Replicas", " ".join(node["replicas"]) or "none"),
    ]
    return "\n".join(f"{label:<10}{one_line(value)}" for label, value in facts if value)


@command()
def nodes(
    session: Session,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NODE...", help="Show these in detail: names, or a host list."),
    ] = None,
    domain: Annotated[
        str | None, typer.Option(metavar="KIND:NAME", help="Only those in, say, rack:r1.")
    ] = None,
) -> None:
    """List the nodes, or show some in detail."""
    server = session.client
    found = server.get("/nodes", domain=domain)
    mention_restore(server)
    if names:
        found = _named(found, names)
        session.show(found, lambda nodes: show("\n\n".join(map(_in_detail, nodes))))
        return
    session.show_table(
        found,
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
        _row,
        empty="No node has joined; add one with `llmgw node add USER@ADDRESS`.",
    )
