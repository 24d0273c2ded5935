"""Who has each node."""

from typing import Any

from llmgw.cli.output import show, show_json, show_table
from llmgw.cli.session import Session, command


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


@command()
def status(session: Session) -> None:
    """Show each node's phase, and the state of Slurm on it."""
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
