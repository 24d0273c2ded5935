"""The cases of benchmarks/bench_costs.py on two small sites, held by counts of statements."""

import hashlib
from contextlib import contextmanager

import pytest

from benchmarks.costs import cases
from benchmarks.costs.site import Site
from llmgw.api.dashboard import overview
from llmgw.api.metrics import measure
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.events import EventQuery
from llmgw.store import accounts, events, nodes, replicas
from tests.control.test_large_fleet import statements
from tests.support.stored import add_node

WHOLE_SITE = (
    *("cordon", "uncordon", "drain", "label", "hold", "release", "choose_build", "enable", "disable", "lend"),
    *("reclaim", "set_group", "remove_group", "set_allowance", "confirm_restore", "apply_file accounts"),
    *("plan starts", "plan overtaken", "plan stops", "plan drains"),
)
FOR_A_MODEL = 4
"""The most statements that a plan's commit takes for each model. The larger site has one more."""


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMGW_CACHE", str(folder / "cache"))
        found = [Site(folder / str(size), size, "json://127.0.0.1:1/") for size in (20, 30)]
        yield found
    for site in found:
        site.cluster.store.close()


async def longest_write(site, name, monkeypatch):
    site.reset()
    work, writing, writes = await cases.prepared(site, name), site.cluster.store.writing, []

    @contextmanager
    def counted():
        with writing() as db, statements(db) as seen:
            writes.append(seen)
            yield db

    with monkeypatch.context() as patch:
        patch.setattr(site.cluster.store, "writing", counted)
        await work
    return max(writes, key=len)


def test_the_benchmark_has_a_case_for_every_action(sites):
    assert cases.missing(sites[0]) == set()


@pytest.mark.parametrize("name", WHOLE_SITE)
async def test_a_change_to_more_nodes_takes_no_more_statements(sites, name, monkeypatch):
    small, large = [len(await longest_write(site, f"{name} all", monkeypatch)) for site in sites]
    assert large <= small + (FOR_A_MODEL if name.startswith("plan") else 0)


def test_the_cluster_page_and_the_metrics_read_each_large_table_once(sites):
    for read in overview.read, measure:
        counts = []
        for site in sites:
            site.reset()
            with site.cluster.store.reading() as db, statements(db) as seen:
                read(db, site.cluster)
            assert [seen.count(str(table._EVERY.compile(db))) for table in (nodes, replicas)] == [1, 1]
            assert not any("accounts.uid" in statement for statement in seen)
            counts.append(len(seen))
        assert counts[0] == counts[1]


def test_only_a_read_transaction_keeps_its_answers(state):
    for id in ("n1", "n2"):
        with state.store.writing() as db:
            before = nodes.every(db)
            add_node(db, id)
            assert len(nodes.every(db)) == len(before) + 1
        with state.store.reading() as db:
            nodes.every(db).clear()
            assert nodes.every(db)[-1].id == id


def test_events_that_are_recorded_together_keep_their_own_nodes(db):
    events.record(db, "ann", "earlier", node="n0")
    entries = [events.Entry("a", ["n1", "n2"]), events.Entry("b"), events.Entry("c", ["n1"], "m")]
    events.record_many(db, "ann", entries)
    found = [(each.what, each.nodes, each.model) for each in events.find(db, EventQuery(limit=3))]
    assert found == [("a", ["n1", "n2"], None), ("b", [], None), ("c", ["n1"], "m")]


def test_the_digest_of_a_setup_is_that_of_all_its_text_and_follows_the_users(sites):
    site, digests = sites[0], set()
    site.reset()
    with site.cluster.store.writing() as db:
        for name in ("Ann", '"users":[]'):
            accounts.put(db, accounts.get(db, "u1").model_copy(update={"name": name}))
            snapshot = ClusterSnapshot.read(db)
            setup = snapshot.desired_setup("n0001")
            text = setup.model_copy(update={"digest": ""}).model_dump_json(exclude={"layout", "key_in"})
            assert setup.digest == hashlib.sha256((text + snapshot._layout_digest).encode()).hexdigest()
            digests.add(setup.digest)
    assert len(digests) == 2
