"""`ctl slurm auto on` and `off`, and what `slurm status` says of them."""

from sqlalchemy import Connection

from llmgw.control.slurm import handover
from llmgw.proto.slurm_auto import AUTO, AutoSettings, AutoStatus
from llmgw.store import operations, slurm, slurm_auto


def turn_on(db: Connection, author: str, settings: AutoSettings) -> list[str]:
    """Returns the nodes that an operator's reclaim had kept from it until now."""
    handover.enabled(db)
    handover.require_all(db, settings.nodes or ())
    slurm.configure(db, author, auto=settings)
    operations.request(db, AUTO, author)
    freed = []
    for id, member in slurm.members(db).items():
        if settings.nodes is not None and id not in settings.nodes:
            _end_loan(db, author, member, "it is no longer lent by demand")
        elif member.kept:
            slurm.save(db, member, author, kept=False)
            freed.append(id)
    return freed


def turn_off(db: Connection, author: str) -> list[str]:
    """Returns the nodes that it had lent. Nothing else would take them back, so they return after their jobs."""
    slurm.configure(db, author, auto=None)
    members = slurm.members(db).values()
    return [each.node for each in members if _end_loan(db, author, each, "lending by demand is off")]


def _end_loan(db: Connection, author: str, member: slurm.Member, reason: str) -> bool:
    if not member.by_demand or member.phase not in ("lending", "lent"):
        return False
    handover.reclaim_one(db, author, handover.note_command(db, member, "reclaim", author, reason))
    return True


def status(db: Connection) -> AutoStatus | None:
    if (settings := slurm.settings(db).auto) is None:
        return None
    operation = operations.get(db, AUTO.id)
    return AutoStatus(
        settings=settings,
        detail=operation.step if operation else "",
        decisions=slurm_auto.state(db).decisions,
    )
