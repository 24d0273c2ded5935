"""A burst of changes must not become a burst of work. The clock is the test's."""

from types import SimpleNamespace

import pytest
from temporalio.api.operatorservice.v1 import ListSearchAttributesResponse
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsResponse

from llmgw.proto.calls import RECONCILE, replica_ref
from llmgw.proto.maintenance import hold_ref
from llmgw.store import operations
from llmgw.util import tasks
from llmgw.worker import sweep


class Clock:
    def __init__(self):
        self.now, self.worked = 1000.0, 0.0

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.worked

    async def sleep(self, seconds):
        self.now += seconds

    def work(self, seconds):
        self.now += seconds
        self.worked += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (tasks, sweep):
        monkeypatch.setattr(module, "time", clock)
    return clock


class BusyTemporal:
    """Takes signals, and runs nothing. It lists its workflows one a page."""

    namespace = "default"

    def __init__(self):
        self.workflow_service = self.operator_service = self
        self.running, self.signalled = set(), []

    async def list_search_attributes(self, *_, **__):
        return ListSearchAttributesResponse()

    async def add_search_attributes(self, *_, **__):
        pass

    async def start_workflow(self, *_, id, **__):
        self.running.add(id)
        self.signalled.append(id)

    async def list_workflow_executions(self, request, **_):
        left = sorted(id for id in self.running if id.encode() > request.next_page_token)
        page = [{"execution": {"workflow_id": id}} for id in left[:1]]
        return ListWorkflowExecutionsResponse(
            executions=page, next_page_token=left[0].encode() if left[1:] else b""
        )


@pytest.fixture
def temporal():
    return BusyTemporal()


@pytest.fixture
def signals(state, temporal, clock):
    """Makes one pass, some seconds later, and gives what it signalled."""
    carrier = sweep.Sweep(state.store)
    carrier.use(temporal)

    async def one_pass(after=0):
        clock.now += after
        temporal.signalled = []
        await carrier._pass()
        return temporal.signalled

    return one_pass


async def test_a_signal_that_is_unread_covers_later_changes(state, signals):
    seen = []
    for _ in range(5):
        await state.store.write(operations.replan)
        seen += await signals()
    assert seen == [RECONCILE.id]
    await state.store.write(operations.acknowledge, RECONCILE.id)
    await state.store.write(operations.replan)
    assert await signals() == [RECONCILE.id]


async def test_an_unread_signal_is_repeated_ever_more_slowly_but_never_given_up(state, signals):
    await state.store.write(operations.replan)
    repeated = [second for second in range(0, 320, 4) if await signals(after=4)]
    assert repeated == [0, 12, 36, 80, 164, 248]


async def test_many_new_replicas_start_as_fast_as_they_are_taken_and_a_hold_does_not_wait(state, signals):
    for number in range(3 * sweep.MOST_UNREAD):
        await state.store.write(operations.request, replica_ref(f"r{number:02}"))
    started = await signals()
    assert len(started) == sweep.MOST_UNREAD
    await state.store.write(operations.request, hold_ref("rack:r1"))
    assert await signals() == ["hold/rack:r1"]
    for id in ["hold/rack:r1", *started[:3]]:
        await state.store.write(operations.acknowledge, id)
    assert len(await signals()) == 3


async def test_replicas_that_never_read_their_signals_do_not_keep_the_rest_from_starting(
    state, signals, temporal
):
    for number in range(3 * sweep.MOST_UNREAD):
        await state.store.write(operations.request, replica_ref(f"r{number:02}"))
    for _ in range(40):
        await signals(after=4)
    assert len(temporal.running) == 3 * sweep.MOST_UNREAD


async def test_the_audit_reads_every_page_and_starts_only_what_is_missing(state, signals, temporal):
    for name in "abc":
        await state.store.write(operations.request, replica_ref(name))
    for id in await signals():
        await state.store.write(operations.acknowledge, id)
    temporal.running.remove("replica/b")
    assert await signals(after=sweep.AUDIT_EVERY + 1) == ["replica/b"]


@pytest.mark.parametrize(("cost", "runs"), [(0.01, 100), (0.1, 10), (4, 2)])
async def test_a_job_that_is_always_wanted_gets_its_share_or_waits_its_longest(
    clock, monkeypatch, cost, runs
):
    monkeypatch.setattr(tasks, "asyncio", SimpleNamespace(sleep=clock.sleep))
    pace, end, done = tasks.Throttle(0.1, longest_wait=1), clock.now + 9.999, 0
    while True:
        await pace.turn()
        if clock.now > end:
            break
        with pace.working():
            clock.work(cost)
        done += 1
    assert done == runs
