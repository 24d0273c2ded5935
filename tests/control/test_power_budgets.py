"""Power budgets: the command, and those that `server.yaml` has."""

import asyncio
import time

import pytest

from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.control.maintenance import power
from llmgw.control.planning import fleet
from llmgw.control.planning.reconcile import commit, propose
from llmgw.proto.actions.power import SET_POWER_BUDGET
from llmgw.proto.facility import FacilitySettings
from llmgw.store import replicas
from llmgw.util.errors import NotFound
from tests.support.admin import ROOT
from tests.support.stored import add_model, add_node, reconcile, serve_all


def set_budget(state, domain, watts):
    request = SET_POWER_BUDGET.parse({"domain": domain, "power": watts})
    return asyncio.run(perform(SET_POWER_BUDGET, Invocation(state, ROOT), request))


def add_rack(db, replicas):
    add_node(db, "n1", labels={"llmgw.io/rack": "r1"}, base_power=100)
    add_model(db, replicas=replicas, profiles=[{"memory": "1GiB", "power": "400W"}])


def test_a_lowered_budget_stops_nothing_and_a_raised_one_makes_room_at_once(state):
    with state.store.writing() as db:
        add_rack(db, 2)
        reconcile(db, state)
        serve_all(db)
    assert "Nothing in it is stopped" in set_budget(state, "rack:r1", "500W").warnings[0]
    with state.store.writing() as db:
        add_model(db, replicas=3, profiles=[{"memory": "1GiB", "power": "400W"}])
        plan = reconcile(db, state)
        assert (len(plan.start), len(plan.stop), len(plan.unplaced)) == (0, 0, 1)
    assert set_budget(state, "rack:r1", "2kW").warnings == []
    with state.store.writing() as db:
        assert len(reconcile(db, state).start) == 1
    assert "did you mean rack:r1" in set_budget(state, "rack:r01", "2kW").warnings[0]
    with pytest.raises(NotFound, match="rack:r2 has no power budget"):
        set_budget(state, "rack:r2", "none")


def test_a_plan_from_before_a_budget_was_lowered_starts_nothing(state, db):
    add_rack(db, 1)
    proposal = propose(db, state.config, time.time())
    power.put(db, "ada", "rack:r1", 200)
    assert proposal.plan.start and not commit(db, proposal)
    assert replicas.every(db) == []


def test_the_latest_change_wins_whether_a_command_or_an_edit_of_the_file_made_it(state, db):
    def start(**racks):
        budgets = {f"rack:{name}": watts for name, watts in racks.items()}
        config = state.config.model_copy(update={"facility": FacilitySettings(budgets=budgets)})
        power.copy_from_file(db, config)
        return list(fleet.snapshot(db, config).facility.budgets.values())

    assert start(a=1, b=2, c=3) == [1, 2, 3]
    power.put(db, "ada", "rack:a", 10)
    power.put(db, "ada", "rack:b", None)
    assert start(a=1, b=2, c=3) == [10, 3]
    assert start(a=5, b=2, c=3) == [5, 3]
    power.put(db, "ada", "rack:a", 10)
    assert start() == [10]
    assert start(a=5, b=2, c=3) == [5, 2, 3]
