"""What taking nodes out of service means for Slurm, which the planner's moves do not show."""

from sqlalchemy import Connection

from llmgw.control.slurm import status
from llmgw.proto.maintenance import Moving
from llmgw.store import slurm
from llmgw.util.readable import count


def warnings(db: Connection, started: list[Moving]) -> list[str]:
    if slurm.settings(db).controller is None:
        return []
    seen, by_node = status.status(db), {node: each for each in started for node in each.nodes}
    found = []
    for node in seen.nodes:
        if node.node in by_node and node.phase in ("lent", "reclaiming") and node.jobs != 0:
            jobs = "an unknown number of Slurm jobs" if node.jobs is None else count(node.jobs, "Slurm job")
            found.append(f"{node.node} runs {jobs}. {_fate(by_node[node.node])}")
    if seen.controller in by_node and not seen.existing:
        found.append(f"{seen.controller} is Slurm's controller. While it is off, no job starts on any node.")
    elif seen.controller in by_node:
        found.append(f"llmgw reaches Slurm through {seen.controller}, which may also be its controller.")
    if seen.shared and seen.shared.server in by_node:
        found.append(
            f"{seen.shared.server} serves {seen.shared.path}. While it is off, every job that uses that path hangs."
        )
    return found


def _fate(started: Moving) -> str:
    if started.deadline:
        return "Slurm starts no more there, and those that are left at the deadline are requeued."
    if started.grace_ends:
        return "Slurm starts no more there, and the drain waits for them to end."
    return "They keep running, and Slurm starts no more there."
