"""Which gateways count as out of date."""

import time

import pytest

from llmgw.control.access import keys
from llmgw.control.attention import checks
from llmgw.proto.keys import KeyRequest
from llmgw.proto.traffic import TableStatus
from llmgw.security.identity import Identity, Role
from llmgw.store import certificates, gateways

EDGE = Identity(Role.GATEWAY, "edge")


@pytest.fixture(autouse=True)
def edge(db):
    certificates.record(db, "key", EDGE, time.time() + 30 * 86400)


def hear(db, worker, ago=0, key="key", **status):
    gateways.heard(db, key, worker, TableStatus(**status), time.time() - ago)


def names(db):
    return [each.name for each in gateways.outdated(db, time.time())]


def make_key(db):
    keys.create(db, "admin", KeyRequest(name="app"), admin=True)


def test_one_worker_that_says_so_puts_its_gateway_in_the_status(db, state):
    hear(db, "w1")
    hear(db, "w2", trouble="it gets no routes")
    seen = [problem.view() for problem in checks.listing(db, state)]
    assert [(each.subject, each.what) for each in seen] == [
        ("gateway edge", "out of date: it gets no routes")
    ]
    hear(db, "w2")
    assert names(db) == []


@pytest.mark.parametrize(
    "end",
    [
        lambda db: hear(db, "restarted"),
        lambda db: certificates.revoke(db, EDGE),
        lambda db: (certificates.record(db, "new", EDGE, time.time() + 60), hear(db, "w2", key="new")),
    ],
    ids=["heard", "revoked", "replaced"],
)
def test_a_silent_gateway_counts_from_the_first_key_that_it_misses(db, end):
    hear(db, "w1", ago=7200)
    assert names(db) == []
    make_key(db)
    assert names(db) == ["edge"]
    end(db)
    assert names(db) == []


def test_a_gateway_that_was_stopped_does_not_count(db):
    hear(db, "w1", ago=61)
    hear(db, "w1", ago=60, stopped=True)
    make_key(db)
    assert names(db) == []
