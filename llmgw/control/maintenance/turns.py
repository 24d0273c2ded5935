"""Beginning and ending one node's turn of maintenance. `MaintainNode` takes the steps in between.

A feature calls `begin` under its own owner's name, and is told the outcome by the operation `turn_ref(node, owner)`.
A turn that fails keeps its claim, so the node stays out until another turn passes or an operator uncordons it.
"""

import secrets
import time

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.maintenance import facility
from llmgw.proto.calls import CHANGED, Outcome, Ref
from llmgw.proto.removal import removal_ref
from llmgw.proto.turns import FEATURE, OWNERS, Order, Owner, Step, StepEnd, Turn, Work, turn_ref
from llmgw.store import claims, events, machines, nodes, operations, scripts, signals, turns
from llmgw.store.claims import Claim
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import Refused
from llmgw.util.readable import format_moment

_ONCE: tuple[Step, ...] = ("script", "reboot")
"""The steps that a turn does not repeat when it goes on from a failed one."""
SERIES_KEPT = 20


def unfit(node: nodes.Node) -> str | None:
    """Why a node's agent cannot take a turn at all."""
    if FEATURE not in node.machine.features:
        return f"its agent is too old; run `llmgw node upgrade {node.id}`"
    if not node.machine.own_unit:
        return "its agent does not run as root in the unit llmgw-agent, as `llmgw node add` sets it up"
    return None


def obstacle(db: Connection, node: nodes.Node | None) -> str | None:
    """Why a node cannot have a turn just now. Silence is no reason: the turn waits for a while, and then fails."""
    if node is None:
        return "it was removed"
    if why := unfit(node):
        return why
    if node.machine.trial and node.machine.trial.open:
        return "it is being upgraded"
    if other := turns.under_way(db, node.id):
        return f"{other.ref.id} is under way"
    if (removal := operations.get(db, removal_ref(node.id).id)) and removal.state == "running":
        return "it is being removed"
    if machines.onboarding_of(db, node.id):
        return "it is being added"
    return facility.why_held(db, node.id)


def refuse_while_script_may_run(db: Connection, node: str) -> None:
    if script := turns.open_script(db, node):
        raise Refused(
            f"a roll's script may run on {node} until {format_moment(script.until)}; wait for that, or run "
            f"`llmgw node roll {node}`, which checks the node and returns it if the script has ended"
        )


def begin(
    db: Connection,
    config: ServerConfig,
    author: str,
    id: str,
    owner: Owner,
    reason: str,
    work: Work,
    series: str = "",
) -> Ref:
    """The texts of `work`'s scripts must be in `store.scripts`.

    After a failed turn of the same `series`, a script that has succeeded and a reboot that has happened are skipped.
    """
    node = nodes.require(db, id)
    if why := obstacle(db, node):
        raise Refused(f"{id} cannot be maintained: {why}")
    turn = Turn(
        node=id,
        owner=owner,
        reason=reason,
        work=work,
        attempt=secrets.token_hex(8),
        series=series,
        gpus=[gpu.uuid for gpu in node.machine.gpus if gpu.uuid],
        again=claims.get(db, id, owner) is not None,
    )
    if earlier := turns.last(db, id, owner):
        retries = dict(list(earlier.retries.items())[-SERIES_KEPT:])
        kept = {"retries": retries, "doubted": earlier.doubted, "open_script": earlier.open_script}
        turn = turn.model_copy(update=kept)
        if series and earlier.series == series and earlier.step is not None:
            done = [step for step in earlier.done if step in _ONCE]
            turn = turn.model_copy(update={"done": done, "boot_id": earlier.boot_id})
    scripts.forget_outputs(db, id, but=tuple(turn.done))
    operations.request(db, turn.ref, author, turn)
    drain(db, config, author, turn)
    events.record(db, author, f"began the maintenance of {id}: {reason}", node=id)
    return turn.ref


def drain(db: Connection, config: ServerConfig, author: str, turn: Turn) -> None:
    now, work = time.time(), turn.work
    claim = Claim(
        node=turn.node,
        owner=turn.owner,
        effect="drain",
        reason=turn.reason,
        author=author,
        since=now,
        grace_ends=now + (config.drain_grace if work.grace is None else work.grace),
        deadline=None if work.deadline is None else now + work.deadline,
        keeps=facility.keeps(config, work.grace, None),
    )
    claims.put(db, claim)


def due(db: Connection, node: str, order: Order) -> Turn | None:
    """The node's turn, if `order` names the very step that it has reached."""
    turn = turns.under_way(db, node)
    return turn if turn and (turn.attempt, turn.step) == (order.attempt, order.step) else None


def end_step(db: Connection, end: StepEnd) -> None:
    """Does nothing if it is repeated, or if the turn was cancelled meanwhile."""
    if (turn := due(db, end.node, end.order)) is None:
        return
    step = end.order.step
    if end.error:
        _fail_step(db, turn, end)
        return
    # The hold may have said by now that the node is safe to power off.
    if step == "drain" and facility.why_held(db, turn.node):
        return
    # The node's check has made sure that no script runs.
    if step in ("script", "check", "check script"):
        turns.close_script(db, turn.node)
        turn = turn.model_copy(update={"open_script": None})
    if end.needs_reboot and step == "reset":
        turn = turn.model_copy(update={"work": turn.work.model_copy(update={"reboot": True})})
    turn = turn.model_copy(update={"done": [*turn.done, step]})
    turns.save(db, turn)
    if turn.step == "return":
        claims.lift(db, turn.node, turn.owner)
    elif turn.step is None:
        _finish(db, turn, f"{turn.node} has passed its check, and is returned")


def _fail_step(db: Connection, turn: Turn, end: StepEnd) -> None:
    answered = end.script in ("ended", "lost earlier")
    changes: dict[str, object] = {"open_script": None} if answered else {}
    if end.order.step == "script" and answered:
        changes["retries"] = turn.retries | {turn.series: turn.retries.get(turn.series, 0) + 1}
    elif end.order.step == "script" and end.script == "unanswered":
        changes["doubted"] = turn.script_run
    turns.save(db, turn.model_copy(update=changes))
    # The operator knew that when they asked for this turn. So the step stays due, and runs the script again.
    if not (end.script == "lost earlier" and turn.doubted == turn.script_run):
        _keep_out(db, turn, end.error)


def cancel(db: Connection, author: str, node: str, why: str = "", *, keep_out: bool = False) -> str:
    """Ends the node's turn at once. A script that has begun runs on, and the next turn takes up its outcome."""
    if (turn := turns.under_way(db, node)) is None:
        raise Refused("it has ended")
    why = why or f"cancelled by {author}"
    events.record(db, author, f"cancelled {turn.ref.id}", node=node)
    if turn.touched or keep_out:
        words = _keep_out(db, turn, f"{why} before it had passed its check", cancelled=True)
    else:
        claims.lift(db, node, turn.owner)
        words = _finish(db, turn, f"{node} is left as it was: {why}", failed=True, cancelled=True)
    signals.send(db, turn.ref, CHANGED, author, "cancelled")
    return words


def abandon_all(db: Connection, why: str) -> None:
    """A restored store does not know which of its turns have gone on since."""
    for turn in turns.all_under_way(db):
        cancel(db, SYSTEM, turn.node, why, keep_out=True)


def forget_node(db: Connection, node: str) -> None:
    """Once it is removed. A machine that is added under the same name takes over nothing from its turns."""
    if turn := turns.under_way(db, node):
        _finish(db, turn, f"{node} was removed", failed=True)
        signals.send(db, turn.ref, CHANGED, SYSTEM, "removed")
    for owner in OWNERS:
        if last := turns.last(db, node, owner):
            turns.save(db, last.model_copy(update={"series": "", "retries": {}, "open_script": None}))


def let_all_back(db: Connection, author: str, ids: list[str]) -> set[str]:
    """Gives those that a failed turn had kept out. Few nodes have a turn's claim or an open script."""
    concerned = {id for owner in OWNERS for id in claims.of_owner(db, ids, owner)}
    for each in operations.among(db, [turn_ref(id, owner).id for id in ids for owner in OWNERS]):
        if (turn := Turn.model_validate(each.intent)).open_script:
            concerned.add(turn.node)
    return {id for id in ids if id in concerned and let_back(db, author, id)}


def let_back(db: Connection, author: str, node: str) -> bool:
    """Lifts the claims that failed turns have left. False if there is none."""
    running = turns.under_way(db, node)
    ended = [owner for owner in OWNERS if running is None or running.owner != owner]
    if running is None:
        refuse_while_script_may_run(db, node)
    lifted = [owner for owner in ended if claims.lift(db, node, owner)]
    for owner in lifted:
        events.record(db, author, f"returned {node} to service, although its {owner} had failed", node=node)
    return bool(lifted)


def _keep_out(db: Connection, turn: Turn, why: str, *, cancelled: bool = False) -> str:
    if nodes.get(db, turn.node) is None:
        return _finish(db, turn, f"{turn.node} was removed", failed=True, cancelled=cancelled)
    # With no grace and no deadline: the node may be serving again, if it is only Slurm that did not come back.
    claim = Claim(
        node=turn.node, owner=turn.owner, effect="drain", reason=why[:2000], author=SYSTEM, since=time.time()
    )
    claims.put(db, claim)
    return _finish(db, turn, f"{turn.node} is kept out: {why}", failed=True, cancelled=cancelled)


def _finish(db: Connection, turn: Turn, words: str, *, failed: bool = False, cancelled: bool = False) -> str:
    id = turn.ref.id
    generation = operations.generation(db, id)
    operations.finish(
        db, Outcome(id=id, generation=generation, step=words, failed=failed, cancelled=cancelled)
    )
    return words
