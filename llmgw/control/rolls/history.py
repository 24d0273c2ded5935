"""Which nodes have made which change, and what a new roll takes over from that. The latest roll carries the record."""

import secrets
import time

from sqlalchemy import Connection

from llmgw.proto.rolls import ROLL, PastRoll, Roll
from llmgw.store import operations, rolls
from llmgw.util.errors import Refused
from llmgw.util.readable import few

KEPT_FOR = 7 * 86400.0


def recent(db: Connection) -> list[PastRoll]:
    """The newest first. For each change, only the last roll that had a node still lists it."""
    last, operation = rolls.last(db), operations.get(db, ROLL.id)
    if last is None or operation is None:
        return []
    newest = PastRoll(
        change=last.work.change,
        ended_at=operation.updated_at,
        stopped=bool(last.at("waiting", "failed")),
        done=[stop.node for stop in last.at("done")],
        undone={stop.node: last.series_of(stop.node) for stop in last.stops if stop.state != "done"},
    )
    older = (_without(each, newest.nodes) if each.change == newest.change else each for each in last.earlier)
    return [newest, *(each for each in older if each.nodes and each.ended_at > time.time() - KEPT_FOR)]


def _without(past: PastRoll, ids: set[str]) -> PastRoll:
    done = [id for id in past.done if id not in ids]
    undone = {id: series for id, series in past.undone.items() if id not in ids}
    return past.model_copy(update={"done": done, "undone": undone})


def go_on(
    past: list[PastRoll], roll: Roll, resume: bool | None, kept_out: set[str]
) -> tuple[Roll, list[str]]:
    """Skips the nodes that have made the roll's change, if that was left unfinished. Gives the warnings too."""
    change, wanted, warnings = roll.work.change, [stop.node for stop in roll.at("waiting")], []
    unfinished = [each for each in past if each.is_unfinished_for(wanted)]
    goes_on = resume is not False and any(each.change == change for each in unfinished)
    if resume and not goes_on:
        if stopped := next((each for each in unfinished if each.stopped), None):
            past = [_as_if(each, roll) if each.change == stopped.change else each for each in past]
        elif not any(each.change == change and each.nodes.intersection(wanted) for each in past):
            raise Refused("no recent roll has left any of these nodes undone, so there is nothing to resume")
        goes_on = True
    done: set[str] = set()
    continued: dict[str, str] = {}
    for each in reversed([each for each in past if each.change == change]):
        done = done - each.nodes | set(each.done)
        continued |= each.undone
    if not change:
        # A check is what returns these, whatever an earlier one has found.
        done -= kept_out
    again = [id for id in wanted if id in done]
    if goes_on and again and again == wanted:
        raise Refused(f"an earlier roll has done {few(again)}, so no node is left; --start-over repeats it")
    if goes_on and again:
        warnings.append(
            f"Going on from an earlier roll, which has done {few(again)}. --start-over takes every node again."
        )
    elif again and change:
        warnings.append(f"An earlier roll has made this change on {few(again)}, and this one makes it again.")
    elif resume is None and not goes_on and (taken := _done_by_another(past, wanted)):
        warnings.append(
            f"The last roll made another change, so this one also takes {few(taken)}. --resume skips what that did."
        )
    as_done = {"state": "done", "detail": "by an earlier roll"}
    stops = [s.model_copy(update=as_done) if goes_on and s.node in done else s for s in roll.stops]
    undone = set() if resume is False else continued.keys() - done
    kept = {stop.node: continued[stop.node] for stop in stops if stop.node in undone}
    return roll.model_copy(update={"stops": stops, "continued": kept, "earlier": past}), warnings


def _done_by_another(past: list[PastRoll], wanted: list[str]) -> list[str]:
    """What the last roll has done, if it stopped. The operator may have mended its script."""
    return [id for id in wanted if id in past[0].done] if past and past[0].stopped else []


def _as_if(past: PastRoll, roll: Roll) -> PastRoll:
    """What is done counts for the new change. A turn that failed does not, or the new script might not run."""
    undone = dict.fromkeys(past.undone, roll.series)
    return past.model_copy(update={"change": roll.work.change, "undone": undone})


def forget_node(db: Connection, id: str) -> None:
    """A machine that is added under the same name has made no change."""
    if (roll := rolls.last(db)) is None:
        return
    series, removed = secrets.token_hex(8), {"state": "skipped", "detail": "it was removed", "seconds": None}
    stops = [s.model_copy(update=removed) if s.node == id and s.state == "done" else s for s in roll.stops]
    earlier = [
        _without(each, {id}).model_copy(update={"undone": each.undone | {id: series}})
        if id in each.nodes
        else each
        for each in roll.earlier
    ]
    changes = {"stops": stops, "earlier": earlier, "continued": roll.continued | {id: series}}
    rolls.save(db, roll.model_copy(update=changes))
