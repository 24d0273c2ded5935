"""Restarting replicas, and spreading them again."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.control.actions.invocation import Invocation, implements
from llmgw.control.maintenance import rebalance, restarts
from llmgw.control.planning import fleet, insight
from llmgw.placement import rebalance as spreading
from llmgw.proto import replacing
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.replacing import REBALANCE, RESTART, Replacements, RestartRequest
from llmgw.proto.insight import Move
from llmgw.proto.views import Body
from llmgw.store import slurm
from llmgw.util.errors import NeedsConsent
from llmgw.util.readable import count


def _answer(call: Invocation, summary: str, operation: str, moves: list[Move]) -> Answer[Replacements]:
    result = Replacements(operation=None if call.dry else operation, moves=moves)
    return Answer(result=result, summary=summary, moves=moves, operations=[operation])


@implements(RESTART)
async def restart(call: Invocation, request: RestartRequest) -> Answer[Replacements]:
    moves: list[Move] = []

    def change(db: Connection) -> Answer[Replacements]:
        chosen = restarts.named(db, request.name)
        ref = restarts.start(db, call.author, chosen, may_interrupt=request.may_interrupt)
        summary = f"{'Would restart' if call.dry else 'Restarting'} {count(len(chosen), 'replica')} of {ref.subject}."
        return _answer(call, summary, ref.id, moves).model_copy(
            update={"scope": " ".join(r.id for r in chosen)}
        )

    rehearsed, moves = await insight.with_moves(call.cluster, change, dry=True)
    stuck = [move for move in moves if move.action == "unplaced" and move.replica in rehearsed.scope.split()]
    lent = await call.cluster.store.read(slurm.members)
    gets_room = any(member.by_demand for member in lent.values())
    if stuck and not (call.dry or request.may_interrupt or gets_room):
        raise NeedsConsent(f"{stuck[0].replica} can be replaced only by stopping it first: {stuck[0].reason}")
    return await call.write(change)


@implements(REBALANCE)
async def spread(call: Invocation, _: Body) -> Answer[Replacements]:
    seen = await call.cluster.store.read(fleet.snapshot, call.config)
    moves = await asyncio.to_thread(spreading.moves, seen, time.time())

    def change(db: Connection) -> Answer[Replacements]:
        rebalance.start(db, call.author)
        doing = (
            f"{'Would move' if call.dry else 'Moving'} {count(len(moves), 'replica')} to restore the spread."
        )
        return _answer(
            call, doing if moves else "No move would spread a model better.", replacing.REBALANCE.id, moves
        )

    return await call.write(change)
