"""`ctl rebalance`, and the steps of its workflow."""

import time

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.maintenance import restarts
from llmgw.control.planning import fleet
from llmgw.placement import rebalance
from llmgw.proto.replacing import REBALANCE, Mark, RebalanceStatus, Replacing
from llmgw.store import operations, replacements, replicas
from llmgw.store.decisions import Change
from llmgw.util.readable import few

SETTLE_WITHIN = 1800.0
LOOK_EVERY = 5.0


def start(db: Connection, author: str) -> None:
    operations.request(db, REBALANCE, author, Replacing(since=time.time()))


def _next(db: Connection, config: ServerConfig) -> list[str]:
    since = restarts.intent(db, REBALANCE).since
    return [replica.id for replica in rebalance.next_to_move(fleet.snapshot(db, config), time.time(), since)]


def status(db: Connection, config: ServerConfig, generation: int) -> RebalanceStatus:
    if restarts.intent(db, REBALANCE).cancelled:
        return RebalanceStatus(**dict(restarts.cancelled(generation)))
    if left := restarts.left(db, REBALANCE):
        stuck = all(replica.blocked and replica.phase == "serving" for replica in left)
        return RebalanceStatus(generation=generation, words=restarts.in_words(left), can_move=stuck)
    if _next(db, config):
        return RebalanceStatus(generation=generation, words="choosing the next moves", can_move=True)
    now, busy = time.time(), rebalance.under_way(fleet.snapshot(db, config))
    # The end of a hold gives a model that was short its room, so that one is loading just now.
    if busy and now < restarts.intent(db, REBALANCE).since + SETTLE_WITHIN:
        words = f"waiting for {few(busy)} to settle"
        return RebalanceStatus(generation=generation, words=words, read_at=now, due=now + LOOK_EVERY)
    skipped = f"; {few(busy)} did not settle, and may be uneven" if busy else ""
    return RebalanceStatus(generation=generation, words=f"no move would help{skipped}", ended=True)


def prepare_moves(db: Connection, config: ServerConfig) -> Change[None]:
    """A move that is stuck is given up, and its replica stays. That is no reason to wake an operator."""
    left = restarts.left(db, REBALANCE)
    stuck, chosen = [each.id for each in left if each.blocked], [] if left else _next(db, config)

    def choose(db: Connection) -> None:
        if restarts.intent(db, REBALANCE).cancelled:
            return
        replacements.mark(db, set(stuck).intersection(replacements.marked(db, REBALANCE.id)), None)
        free = [id for id in chosen if (replica := replicas.get(db, id)) and replica.mark is None]
        replacements.mark(db, free, Mark(operation=REBALANCE.id, reason=rebalance.REASON))

    return choose
