"""Holds with times, and restarts, in the store."""

import time

import pytest

from llmgw.control import cancelling
from llmgw.control.attention import checks
from llmgw.control.maintenance import bookings, facility, rebalance
from llmgw.control.slurm import cluster
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.slurm import EnableRequest
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.store import bookings as stored
from llmgw.store import holds, nodes, operations, replacements, replicas, slurm
from llmgw.util.errors import BadInput, Refused
from llmgw.util.times import zoned
from tests.control.test_slurm import GPU, comply, lend, report
from tests.support.admin import Listener
from tests.support.stored import add_model, add_node, reconcile, serve_all

RACK = "rack:r1"


def fill(db, state):
    add_node(db, "a", labels={"llmgw.io/rack": "r1"}, gpus=[GPU])
    add_model(db, profiles=[{"gpus": 1}])
    reconcile(db, state)
    serve_all(db)


class Calendar:
    """Books, lets time pass, and takes the workflow's steps."""

    def __init__(self, db, state, monkeypatch):
        self.db, self.config, self.start = db, state.config, time.time()
        self.now = self.start
        monkeypatch.setattr(time, "time", lambda: self.now)

    def book(self, drain=True, **more):
        return bookings.hold(self.db, self.config, "ann", HoldRequest(domain=RACK, drain=drain, **more))

    def at(self, minutes):
        self.now = self.start + 60 * minutes
        for step in bookings.begin, bookings.release, bookings.restore_spread:
            step(self.db, self.config, RACK)
        return holds.get(self.db, RACK)

    def status(self):
        return bookings.status(self.db, self.config, RACK, 0)


@pytest.fixture
def calendar(db, state, monkeypatch):
    fill(db, state)
    return Calendar(db, state, monkeypatch)


@pytest.mark.parametrize(
    ("text", "zone"),
    [
        ("2027-03-01T13:00Z", None),
        ("2027-03-01T14:00+01:00", "Asia/Tokyo"),
        ("2027-03-01 14:00 Europe/Berlin", None),
        (" 2027-03-01T14:00:00 ", "Europe/Berlin"),
    ],
)
def test_a_time_takes_its_zone_in_each_form(text, zone):
    assert zoned(text, zone) == 1803906000


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("2027-03-01T14:00", "has no time zone"),
        ("2027-10-31 02:30 Europe/Berlin", r"comes twice.*02:30\+02:00 or 2027-10-31T02:30\+01:00"),
        ("2027-03-28 02:30 Europe/Berlin", "does not come"),
        ("2027-03-01 14:00 Berlin", "Europe/Berlin"),
        ("2027-03-01T14:00+05:00 Europe/Berlin", "give only one"),
        ("03/01/2027 14:00 UTC", "not a date and time"),
        ("14:00", "not a date and time"),
    ],
)
def test_a_time_that_could_mean_two_things_is_refused(text, words):
    with pytest.raises(BadInput, match=words):
        zoned(text)


def test_bad_times_book_nothing(db, calendar):
    for times, words in [
        ({"at": "2020-01-01T00:00Z"}, "--at: .* is past"),
        ({"at": "+2h", "until": "+1h"}, "later than --at"),
        ({"until": "+400d"}, "more than a year"),
        ({"at": "+2h", "deadline": 60}, "--at is the deadline"),
    ]:
        with pytest.raises(BadInput, match=words):
            calendar.book(**times)
    assert (stored.every(db), holds.every(db)) == ([], [])


def test_it_begins_in_time_to_be_empty_and_rebalances_once_the_nodes_are_back(db, calendar):
    assert calendar.book(at="+60m", until="+120m").operation == "booking/rack:r1"
    assert calendar.at(38.9) is None
    assert calendar.at(39).deadline == calendar.start + 59 * 60
    nodes.set_presence(db, "a", "lost")
    assert (calendar.at(119) is not None, calendar.at(120)) == (True, None)
    assert (calendar.status().words, operations.get(db, "rebalance")) == (
        "rack:r1 is released; waiting for a before rebalancing",
        None,
    )
    nodes.set_presence(db, "a", "here")
    calendar.at(121)
    assert (calendar.status().ended, operations.get(db, "rebalance").state) == (True, "running")


def test_after_an_outage_it_stops_no_replica_at_once_and_holds_nothing_whose_time_is_over(calendar):
    calendar.book(at="+60m", until="+120m")
    assert calendar.at(70).deadline is None
    calendar.at(120)
    calendar.book(at="+60m", until="+120m")
    assert (calendar.at(300), calendar.status().failed) == (None, True)


def test_it_does_not_release_a_hold_that_somebody_else_placed(db, state, calendar):
    calendar.book(at="+60m", until="+120m")
    facility.hold(db, state.config, "bob", HoldRequest(domain=RACK))
    assert calendar.at(50).drain
    assert calendar.at(500) is not None


def test_a_long_notice_makes_it_begin_earlier_and_keeps_its_deadline(db, calendar):
    slurm.configure(db, auto=AutoSettings(notice=1770))
    calendar.book(at="+1d")
    assert calendar.at(24 * 60 - 50).deadline == calendar.start + 86400 - 1800


def test_the_end_of_a_booking_moves_without_holding_anything_now(calendar):
    calendar.book(at="+60m", until="+120m")
    calendar.book(drain=False, until="+180m")
    assert (calendar.at(1), calendar.at(50).drain, calendar.at(179).drain) == (None, True, True)
    assert calendar.at(180) is None


def test_holding_again_keeps_it_past_its_end_and_being_late_is_critical(db, state, calendar):
    calendar.book(at="+60m", until="+120m")
    calendar.at(50)
    calendar.book(reason="still working")
    assert calendar.at(500) is not None
    assert [each.severity for each in checks.listing(db, state) if each.kind == "hold_draining"] == [
        "critical"
    ]


def test_cancelling_a_booking_that_is_over_releases_nobodys_hold(db, state, calendar):
    calendar.book(until="+10m")
    nodes.set_presence(db, "a", "lost")
    calendar.at(10)
    facility.hold(db, state.config, "bob", HoldRequest(domain=RACK))
    cancelling.cancel(db, "ann", "booking/rack:r1")
    assert calendar.at(11) is not None


def test_a_rebalancing_waits_for_a_model_that_is_loading(db, state, calendar):
    add_model(db, "other", replicas=2, profiles=[{"gpus": 0}])
    reconcile(db, state)
    rebalance.start(db, "ann")
    assert rebalance.status(db, state.config, 0).words == "waiting for other to settle"
    serve_all(db)
    assert rebalance.status(db, state.config, 0).ended


def test_an_end_can_be_given_alone_and_moved(calendar):
    calendar.book(drain=False, until="+10m")
    calendar.book(drain=False, until="+20m")
    with pytest.raises(Refused, match="has begun"):
        calendar.book(at="+5h")
    assert (calendar.at(15) is not None, calendar.at(20)) == (True, None)


def test_a_lent_node_is_reserved_in_slurm_at_once_and_freed_by_a_cancel(db, state, calendar):
    add_node(db, "b", labels={"llmgw.io/rack": "r1"})
    cluster.enable(db, "test", EnableRequest(controller="b", nodes=["b"]))
    report(db, "b")
    lend(db, state, "b")
    assert comply(db, "b").until is None
    calendar.book(at="+3d")
    assert comply(db, "b").until == calendar.start + 3 * 86400
    cancelling.cancel(db, "ann", "booking/rack:r1")
    assert (comply(db, "b").until, calendar.status().cancelled, calendar.at(9999)) == (None, True, None)


async def test_a_booking_says_now_what_would_not_fit_and_a_release_cancels_it(state):
    await state.store.write(fill, state)
    async with Listener(state).with_accounts().api("ada") as api:
        body = {"domain": RACK, "drain": True, "at": "+3d"}
        assert (
            "As things are, m would not fit elsewhere"
            in (await api.post("/dry-run/facility/hold", json=body)).text
        )
        assert [move["model"] for move in (await api.post("/facility/hold", json=body)).json()["moves"]] == [
            "m"
        ]
        (rack,) = (await api.get("/facility")).json()
        assert (rack["hold"], rack["booking"]["author"]) == (None, "ada")
        (await api.post("/facility/release", json={"domain": RACK})).raise_for_status()
        assert (await api.get("/facility")).json()[0]["booking"] is None


async def test_a_restart_with_no_room_needs_consent_and_then_stops_first(state):
    await state.store.write(fill, state)
    async with Listener(state).with_accounts().api("ada") as api:
        assert (await api.post("/restart", json={"name": "n"})).status_code == 404
        assert (await api.post("/restart", json={"name": "m"})).status_code == 428
        assert await state.store.read(replacements.marked, "restart/m") == []
        (await api.post("/restart", json={"name": "m", "may_interrupt": True})).raise_for_status()
    await state.store.write(reconcile, state)
    assert [each.phase for each in await state.store.read(replicas.every)] == ["stopping"]
