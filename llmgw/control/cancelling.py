"""Cancelling an operation. Each kind is cancelled by its own command, or says why it cannot be."""

from sqlalchemy import Connection

from llmgw.control import operations as views
from llmgw.control.maintenance import bookings, claims, drains, facility, restarts, turns
from llmgw.control.rolls import requests as rolls
from llmgw.control.slurm import handover
from llmgw.control.upgrades import requests as upgrades
from llmgw.proto.accounts import Role
from llmgw.proto.calls import CHANGED, Outcome
from llmgw.proto.maintenance import OPERATOR
from llmgw.proto.slurm import ReclaimRequest
from llmgw.proto.views import Cancelled
from llmgw.store import events, operations, replicas, signals, slurm
from llmgw.store.operations import Operation
from llmgw.util.errors import Refused

_ADMINS_ONLY = ("OnboardNode", "UpgradeNodes", "MaintainNode", "RollNodes")
_WHY_NOT = {
    "AcceptGpus": "it is a single step",
    "Reconcile": "it runs for as long as the cluster does",
    "Facility": "it only takes commands; `llmgw ctl facility release DOMAIN` ends a hold",
    "SlurmCluster": "it keeps Slurm set up; `llmgw ctl slurm disable` turns Slurm off",
    "SlurmSchedule": "it waits for its window; `llmgw ctl slurm schedule delete NAME` deletes that",
    "SlurmAuto": "it follows demand; `llmgw ctl slurm auto off` ends that",
    "Model": "a model's change is undone with `llmgw ctl rollback`, `scale` or `delete`",
}


def least_role(db: Connection, id: str) -> Role:
    """Whoever may start it."""
    return "admin" if views.one(db, id).kind in _ADMINS_ONLY else "operator"


def is_offered(db: Connection, id: str) -> bool:
    """Also for a lent node or an emptied hold, which whoever follows them sees as done."""
    operation = operations.get(db, id)
    return operation is not None and operation.state == "running" and operation.kind not in _WHY_NOT


def cancel(db: Connection, author: str, id: str) -> Cancelled:
    kind, operation = views.one(db, id).kind, operations.get(db, id)
    try:
        if kind in _WHY_NOT:
            raise Refused(_WHY_NOT[kind])
        if operation is None or operation.state != "running":
            raise Refused("it has ended")
        return Cancelled(id=id, outcome=_cancel(db, author, operation))
    except Refused as error:
        raise Refused(f"{id} cannot be cancelled: {error}") from None


def _cancel(db: Connection, author: str, operation: Operation) -> str:
    subject = operation.subject
    node, _, rest = subject.partition("/")
    match operation.kind:
        case "BookedHold" if bookings.cancel(db, author, subject):
            return f"the booked hold of {subject} is cancelled"
        case "BookedHold" | "HoldDomain":
            facility.release(db, author, subject, "cancelled")
            return f"{subject} is released"
        case "RestartReplicas" | "Rebalance":
            restarts.cancel(db, author, operation.ref)
            return "no more replicas are replaced"
        case "DrainNode" if rest != OPERATOR:
            raise Refused(f"this drain belongs to {rest}; {drains.how_to_end(node, rest)} ends it")
        case "DrainNode":
            claims.uncordon(db, author, node)
            return f"{node} is uncordoned"
        case "MaintainNode":
            return turns.cancel(db, author, node)
        case "RollNodes":
            rolls.cancel(db, author)
            return "the roll ends after the nodes that it has begun to change"
        case "RemoveNode":
            claims.uncordon(db, author, node)
            return f"{node} is uncordoned, and stays unless it has begun to uninstall"
        case "SlurmHandover":
            return _cancel_lend(db, author, node)
        case "UpgradeNodes":
            upgrades.cancel(db, author)
            return "the upgrade ends once no node is trying the release"
        case "Replica":
            replicas.stop(db, subject, "cancelled", author)
            return f"{subject} stops; its model gets another replica if it still wants one"
        case "InstallEngine":
            return _end_at_once(db, author, operation, f"`llmgw ctl engine-build {node} {rest} auto`")
        case "OnboardNode":
            return _end_at_once(db, author, operation, f"`llmgw node add {subject}`")
        case "StageWeights":
            return _end_at_once(db, author, operation, "`llmgw ctl apply --stage`")
    raise Refused(f"this server does not know its kind, {operation.kind}")


def _cancel_lend(db: Connection, author: str, node: str) -> str:
    member = slurm.member(db, node)
    if member is None or member.phase == "llmgw":
        raise Refused(f"{node} is not being lent")
    if member.phase == "reclaiming":
        raise Refused(f"{node} is being taken back; `llmgw ctl slurm lend {node}` lends it again")
    handover.reclaim(db, author, ReclaimRequest(nodes=[node], reason="cancelled"))
    return f"{node} is taken back from Slurm, after any job that runs there"


def _end_at_once(db: Connection, author: str, operation: Operation, again: str) -> str:
    """For work that can be left half done, since its next start goes on from there."""
    words = f"cancelled by {author}; {again} starts it again"
    events.record(db, author, f"cancelled {operation.id}")
    outcome = Outcome(
        id=operation.id, generation=operation.generation, step=words, failed=True, cancelled=True
    )
    operations.finish(db, outcome)
    signals.send(db, operation.ref, CHANGED, author, "cancelled")
    return words
