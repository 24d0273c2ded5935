"""The writes of `SlurmHandover`, which chooses their order.

A command or a report can come between the workflow's read and its write, and an activity can run twice. So each
step looks again in its own transaction, and does nothing unless it is still due.
"""

from sqlalchemy import Connection

from llmgw.control.slurm import handover, handover_status
from llmgw.proto.slurm_calls import Confirmation
from llmgw.proto.slurm_node import Want
from llmgw.store import claims, events, slurm
from llmgw.store.operations import SYSTEM


def call_off_lend(db: Connection, id: str) -> None:
    if why := handover_status.read(db, id).starves:
        slurm.save(db, handover.reclaim_one(db, SYSTEM, handover.require(db, id)), refusal=why)


def ask_for(db: Connection, id: str, want: Want) -> None:
    """Stores the node's next desired state. Slurm is offered a node only when no reservation is left on it."""
    status = handover_status.read(db, id)
    if status.must_ask_for(want):
        requeue = status.past_deadline and want != "open"
        handover.set_desired_state(db, handover.require(db, id), want, requeue, status.cancels)


def record_confirmation(db: Connection, confirmation: Confirmation) -> None:
    member = slurm.member(db, confirmation.node)
    if member and member.posture and member.posture.number == confirmation.number:
        slurm.save(db, member, confirmed=True)


def mark_lent(db: Connection, id: str) -> None:
    status = handover_status.read(db, id)
    if status.phase == "lending" and status.is_open:
        handover.enter(db, SYSTEM, handover.require(db, id), "lent")
        claims.put(db, handover.claim(id, SYSTEM, "cordon"))
        events.record(db, SYSTEM, f"{id} is lent to Slurm", node=id)


def end_window(db: Connection, id: str) -> None:
    if handover_status.read(db, id).window_ended:
        member = handover.note_command(db, handover.require(db, id), "reclaim", SYSTEM, "its window ends")
        handover.reclaim_one(db, SYSTEM, member)
        events.record(db, SYSTEM, f"reclaiming {id} from Slurm: its window ends", node=id)


def mark_returned(db: Connection, id: str) -> None:
    member = slurm.member(db, id)
    if member and member.phase == "reclaiming" and not member.may_have_jobs:
        handover.return_to_llmgw(db, SYSTEM, [member], member.refusal)
        events.record(db, SYSTEM, f"{id} is back from Slurm", node=id)
