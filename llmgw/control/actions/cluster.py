"""Cancelling an operation, freeing the cache, and confirming a restore."""

from sqlalchemy import Connection

from llmgw.control import cancelling
from llmgw.control.actions.invocation import Invocation, implements, writes
from llmgw.control.cache import pruning
from llmgw.control.restore import waiting
from llmgw.proto.actions.action import Answer
from llmgw.proto.actions.cluster import CANCEL_OPERATION, CONFIRM_RESTORE, PRUNE_CACHE, REMOVE_FROM_CACHE
from llmgw.proto.cache import Pruned, PruneRequest, RemoveRequest
from llmgw.proto.restore import ConfirmRequest, RestoreView
from llmgw.proto.views import Cancelled, CancelRequest
from llmgw.store import decisions
from llmgw.util.readable import count, few, format_size
from llmgw.util.tasks import off_loop


@writes(CANCEL_OPERATION)
def cancel(db: Connection, call: Invocation, request: CancelRequest) -> Answer[Cancelled]:
    call.caller.require(cancelling.least_role(db, request.id))
    cancelled = cancelling.cancel(db, call.author, request.id)
    summary = f"If it is cancelled, {cancelled.outcome}" if call.dry else cancelled.outcome
    return Answer(result=cancelled, summary=summary)


def _pruned(pruned: Pruned) -> Answer[Pruned]:
    removed, freed = ("would remove", "would free") if pruned.dry_run else ("removed", "freed")
    return Answer(
        result=pruned,
        summary=f"{freed} {format_size(pruned.freed)}"
        if pruned.removed
        else "nothing in the cache is unused",
        details=[
            f"{removed} {each.source} ({each.kind}, {format_size(each.size)})" for each in pruned.removed
        ],
        warnings=[
            f"Kept {each.source} ({format_size(each.size)}), which is an only copy. "
            f"`llmgw ctl cache remove {each.id}` deletes it for good."
            for each in pruned.only_copies
        ],
        changes=bool(pruned.removed),
    )


@implements(PRUNE_CACHE)
async def prune(call: Invocation, _: PruneRequest) -> Answer[Pruned]:
    return _pruned(await off_loop(lambda: pruning.prune(call.cluster, call.author, dry_run=call.dry)))


@implements(REMOVE_FROM_CACHE)
async def remove(call: Invocation, request: RemoveRequest) -> Answer[Pruned]:
    return _pruned(await off_loop(lambda: pruning.remove(call.cluster, call.author, request)))


@implements(CONFIRM_RESTORE)
async def confirm(call: Invocation, request: ConfirmRequest) -> Answer[RestoreView]:
    """The dry run's scope is the digest that the confirmation must bring."""
    store = call.cluster.store
    if not call.dry:
        confirmed = await decisions.commit(store, waiting.prepare_confirm, call.author, request)
        return Answer(result=confirmed, summary="The restore is confirmed.")
    seen = await store.read(waiting.view)
    if not seen.waiting:
        return Answer(result=seen, summary="No restore is waiting.", changes=False)
    unheard = f"Not heard from yet: {few(seen.unheard, 12)}. One that differs will wait to be confirmed."
    return Answer(
        result=seen,
        summary=f"Accepts {count(len(seen.differences), 'difference')} from the backup.",
        details=[f"{each.node}: {each.what}; {each.then}." for each in seen.differences],
        warnings=[unheard] if seen.unheard else [],
        scope=seen.digest,
    )
