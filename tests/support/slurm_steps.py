"""Runs the real steps of Slurm's workflows in the caller's transaction, with no Temporal.

Each call is a new run, as after a crash, so every test that uses these also shows that a run skips what is done.
"""

from contextlib import suppress
from types import SimpleNamespace

from llmgw.activities.control.slurm import Slurm
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import handover_ref
from llmgw.workflows.slurm_cluster import SlurmCluster
from llmgw.workflows.slurm_handover import SlurmHandover

MOST_STEPS = 50


class _Waits(Exception):
    """The workflow has nothing more to do until there is news."""


class _InTransaction:
    """Stands in for the base of a workflow, and for the store."""

    def __init__(self, db, ref, cache=None):
        self.db, self.ref, self.steps = db, ref, []
        store = SimpleNamespace(read=self._query, write=self._query, shared=False)
        self._activities = Slurm(SimpleNamespace(store=store, cache=cache))

    async def _query(self, query, *arguments):
        return query(self.db, *arguments)

    async def local_activity(self, call, argument):
        self.steps.append(call.name)
        assert len(self.steps) < MOST_STEPS, self.steps
        return await getattr(Slurm, call.name).__wrapped__(self._activities, argument)

    async def read(self, call):
        return await self.local_activity(call, self.ref)

    refresh = read

    async def renew_if_long(self):
        pass


class _Handover(_InTransaction, SlurmHandover):
    async def _wait_for(self, what):
        raise _Waits

    async def run_task(self, key):
        raise _Waits


class _Cluster(_InTransaction, SlurmCluster):
    pass


def _run(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a step waits for something other than the store")


def advance_handover(db, node):
    """Runs until it waits, and gives what it has read last."""
    handover = _Handover(db, handover_ref(node))
    with suppress(_Waits):
        _run(handover.run(handover.ref))
    return handover._node


def advance_slurm(db, cache=None):
    """Takes the steps that need no machine, and gives what is left to do."""
    return _run(_Cluster(db, SLURM_CLUSTER, cache)._update_settings())
