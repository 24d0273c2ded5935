"""Where a node's turn stands: as fields for `MaintainNode`, and in words for people. It only reads."""

from sqlalchemy import Connection

from llmgw.control.maintenance import facility
from llmgw.control.slurm import handover_status
from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import drain_ref
from llmgw.proto.turns import Order, Turn, TurnStatus
from llmgw.store import claims, nodes, operations, turns
from llmgw.store.claims import HEALTH


def read(db: Connection, ref: Ref, generation: int) -> TurnStatus:
    id = ref.subject.partition("/")[0]
    turn, node = turns.under_way(db, id), nodes.get(db, id)
    if turn is None or turn.ref != ref or turn.step is None:
        return TurnStatus(generation=generation, words="it has ended", ended=True)
    # A held node may well be switched off, so its silence does not count.
    held = facility.why_held(db, id) if turn.step == "drain" else None
    return TurnStatus(
        generation=generation,
        words=turn.step,
        order=Order(owner=turn.owner, attempt=turn.attempt, step=turn.step),
        work=turn.work,
        gpus=turn.gpus,
        waits_for=held or (_waits_for(db, turn, node) if node else ""),
        runs_script=node is not None and node.machine.runs_script,
        silent=node is not None and node.presence != "here" and not held,
        held=bool(held),
        removed=node is None,
        facts={"Reason": turn.reason, "Done": ", ".join(turn.done)},
    )


def _waits_for(db: Connection, turn: Turn, node: nodes.Node) -> str:
    if node.presence != "here":
        return f"it is {node.presence}"
    match turn.step:
        case "drain":
            drain = operations.get(db, drain_ref(node.id, turn.owner).id)
            return "" if drain and drain.state == "done" else "it is not empty yet"
        case "reboot" if turn.boot_id in ("", node.machine.boot_id):
            return "its boot id is still the same"
        # Only here does its health count. A half-installed driver makes it unhealthy until the reboot.
        case "check" | "return" if health := claims.get(db, node.id, HEALTH):
            return f"it is unhealthy: {health.reason}"
        case "return":
            slurm = handover_status.read(db, node.id)
            if slurm.can_open and not slurm.is_open:
                return f"it is not open to Slurm's jobs again ({slurm.words})"
    return ""
