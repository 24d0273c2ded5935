"""Commands that arrive as signals, from Temporal's web UI or CLI."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from sqlalchemy import Connection
from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode

from llmgw.proto.maintenance import Signalled
from llmgw.store import events, intent_times
from llmgw.store.database import Store
from llmgw.util.errors import Refused, Unavailable

AUTHOR = "temporal"


async def run_command(store: Store, signal: Signalled, command: Callable[[float], Awaitable[str]]) -> str:
    """`command` is told when the signal was sent.

    A sender gets no answer, so a refusal goes into the workflow's notes and the events.
    """
    sent = await _when_sent(signal)
    try:
        return await command(sent)
    except Refused as error:
        words = f"refused the signal {signal.name}: {error}"
        await store.write(events.record, AUTHOR, words)
        return words


def fresh(db: Connection, subject: str, sent: float) -> bool:
    """False for a signal that has been handled already, or that a later command has overtaken."""
    return intent_times.last(db, subject) < sent


async def _when_sent(signal: Signalled) -> float:
    """From the history. The workflow's own clock says only when a worker got round to the signal."""
    handle = activity.client().get_workflow_handle(
        signal.to.id, run_id=signal.run or activity.info().workflow_run_id
    )
    try:
        times = [
            event.event_time.ToNanoseconds() / 1e9
            async for event in handle.fetch_history_events(rpc_timeout=timedelta(seconds=10))
            if event.workflow_execution_signaled_event_attributes.signal_name == signal.name
        ]
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            # An earlier run's history has expired. Nothing says that the signal is not older than a command.
            return 0.0
        raise Unavailable(f"cannot read the workflow's history: {error}") from None
    return times[signal.number]
