"""The running copies of models."""

from typing import Any

from llmgw.cli.output import ago, one_line, sanitize, show, show_json, show_table
from llmgw.cli.session import Session, command


def _place(shard: dict[str, Any]) -> str:
    return f"{shard['node']}" + (f":{','.join(map(str, shard['gpus']))}" if shard["gpus"] else "")


def _row(replica: dict[str, Any]) -> list[object]:
    return [
        replica["id"],
        replica["model"],
        replica["state"],
        " ".join(map(_place, replica["shards"])),
        replica["restarts"],
        ago(replica["created_at"]),
        replica["detail"],
    ]


@command()
def replicas(session: Session) -> None:
    """List the replicas. For one that failed, show why, the fix, and that part of its log."""
    found = session.client.get("/replicas")
    if session.as_json:
        show_json(found)
        return
    show_table(
        ["REPLICA", "MODEL", "STATE", "NODE:GPUS", "RESTARTS", "CREATED", "DETAIL"],
        map(_row, found),
        empty="No replicas; `llmgw ctl models` shows what is wanted.",
    )
    for replica in found:
        if replica["state"] == "failed" and (replica["log_tail"] or replica["exit_code"] is not None):
            code = "" if replica["exit_code"] is None else f" with exit code {replica['exit_code']}"
            tail = sanitize(replica["log_tail"]).splitlines()[-10:]
            show("\n    ".join([f"\n{one_line(replica['id'])} failed{code}", *tail]))
