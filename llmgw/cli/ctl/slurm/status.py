"""Who has each node."""

from typing import Any

from llmgw.cli.output import show, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import count, format_duration, format_moment

DECISIONS_SHOWN = 5


def _row(machine: dict[str, Any]) -> list[object]:
    daemons = (
        name.removesuffix(".service") + ("" if state == "active" else f" ({state})")
        for name, state in machine["daemons"].items()
    )
    return [
        machine["node"],
        machine.get("phase"),
        machine.get("replicas"),
        machine.get("jobs"),
        machine.get("slurm_state"),
        ", ".join(daemons),
        machine["shared"],
        machine["users"],
        "yes" if machine["containers"] else None,
        "; ".join(filter(None, [machine["detail"], machine["error"], *machine["notes"]])),
    ]


def _show_demand(found: dict[str, Any]) -> None:
    if (pending := found["pending_jobs"]) is None:
        show("\nSlurm's queue is unread.")
    else:
        wanted = f"; those that wait only for nodes ask for {count(found['pending_gpus'], 'GPU')}"
        show(f"\n{count(pending, 'job')} pending{wanted if pending else ''}.")
    if (auto := found["auto"]) is None:
        show("Lending by demand is off; `llmgw ctl slurm auto on` turns it on.")
        return
    show(
        f"Lending by demand is on, with {format_duration(auto['settings']['notice'])} of notice: {auto['detail']}"
    )
    if latest := auto["decisions"][:DECISIONS_SHOWN]:
        show("")
        rows = ([format_moment(d["at"]), d["action"], ",".join(d["nodes"]), d["reason"]] for d in latest)
        show_table(["WHEN", "DECISION", "NODES", "WHY"], rows)


@command()
def status(session: Session) -> None:
    """Show each node's phase, the state of Slurm on it, and the jobs that wait."""
    found = session.client.get("/slurm")
    if session.as_json:
        show_json(found)
        return
    show(found["detail"])
    if found["enabled"]:
        kind = (
            "the site's own Slurm"
            if found["existing"]
            else f"cluster {found['cluster']}, partition {found['partition']}"
        )
        path = found["shared"]["path"] if found["shared"] else "none"
        show(
            f"Controller {found['controller']}; {kind}; shared path {path}; "
            f"users {found['users']}; containers {found['containers']}\n"
        )
        headers = [
            "NODE",
            "PHASE",
            "REPLICAS",
            "JOBS",
            "IN SLURM",
            "DAEMONS",
            "SHARED",
            "USERS",
            "CONTAINERS",
            "DETAIL",
        ]
        show_table(headers, map(_row, [*found["machines"], *found["nodes"]]))
        _show_demand(found)
