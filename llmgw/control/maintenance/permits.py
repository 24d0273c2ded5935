"""What a node may ask the agent API about its turn.

Whoever can reach Temporal can send a node any activity. So the store alone decides whether a node runs a script or
reboots, and only `turns.begin` writes that there.
"""

import time

from sqlalchemy import Connection

from llmgw.control.maintenance.turns import due
from llmgw.proto.turns import OpenScript, Order, Permit, PermitRequest, Script, ScriptOutput, Turn
from llmgw.store import events, nodes, scripts, turns
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import Refused, Unavailable

STOPPED_WITHIN = 60.0
"""Beyond its time limit, a script has been stopped by then."""


def _require(db: Connection, node: str, order: Order) -> Turn:
    if turn := due(db, node, order):
        return turn
    raise Refused(f"no turn of {node} is at the step `{order.step}`")


def _script_of(turn: Turn) -> Script:
    script = {"script": turn.work.script, "check script": turn.work.check}.get(turn.step or "")
    if script is None:
        raise Refused(f"the step `{turn.step}` has no script")
    return script


def permit(db: Connection, node: str, request: PermitRequest) -> Permit:
    turn = _require(db, node, request.order)
    if turn.step == "reboot":
        return _permit_reboot(db, turn, request.boot_id)
    if turn.step == "reset":
        return Permit(run=turn.attempt)
    script = _script_of(turn)
    if (text := scripts.text_of(db, script.sha256)) is None:
        raise Refused(f"the server no longer has {script.name}")
    # The operator's check is run afresh by each turn.
    run = turn.script_run if turn.step == "script" else turn.attempt
    _note_script(db, turn, run, request.boot_id)
    return Permit(run=run, attempt=turn.attempt, script=text, seconds=turn.work.script_timeout)


def _note_script(db: Connection, turn: Turn, run: str, boot_id: str) -> None:
    """A script outlives a turn that is cancelled. One that is still running puts off the start of this one."""
    now, other = time.time(), turns.open_script(db, turn.node)
    starts = other.until if other and other.run != run else now
    until = max(starts + turn.work.script_timeout + STOPPED_WITHIN, other.until if other else now)
    script = OpenScript(run=run, boot_id=boot_id, until=until)
    turns.save(db, turn.model_copy(update={"open_script": script}))


def _permit_reboot(db: Connection, turn: Turn, boot_id: str) -> Permit:
    if not turn.boot_id:
        # A report from an earlier boot would pass for the proof of this reboot.
        if not boot_id or nodes.require(db, turn.node).machine.boot_id != boot_id:
            raise Unavailable(f"waiting for {turn.node} to report its boot id")
        turn = turn.model_copy(update={"boot_id": boot_id})
        turns.save(db, turn)
        events.record(db, SYSTEM, f"rebooting {turn.node}", node=turn.node)
    return Permit(run=turn.attempt, rebooted=boot_id != turn.boot_id)


def keep_output(db: Connection, node: str, output: ScriptOutput) -> None:
    _script_of(_require(db, node, output.order))
    scripts.keep_output(db, node, output.order.step, output.text)
