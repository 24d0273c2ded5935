import asyncio
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import delete, event, text

from llmgw.api import metrics, monitoring
from llmgw.control.models import changes
from llmgw.control.nodes import exporters, labels
from llmgw.proto.maintenance import LabelRequest
from llmgw.security.identity import Identity, Role
from llmgw.server.state import open_state
from llmgw.store import certificates, operations, replica_failures, replicas
from llmgw.store.tables.traffic import demand
from tests.monitoring import busy
from tests.support.admin import app_for
from tests.support.places import CHECKOUT
from tests.support.stored import at_once


def samples(state):
    families = text_string_to_metric_families(metrics.exposition(state).decode())
    return [sample for family in families for sample in family.samples]


def read(state):
    """By name, and then by the labels' values in the order of their names."""
    found = {}
    for name, names, value, *_ in samples(state):
        found.setdefault(name.removeprefix("llmgw_"), {})[" ".join(names[n] for n in sorted(names))] = value
    return found


def above_zero(values):
    return {key: value for key, value in values.items() if value}


def client(state):
    transport = httpx.ASGITransport(app_for(state))
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


def test_the_figures_are_those_of_the_store(filled):
    found = read(filled)
    expected = {
        "requests_total": {"chat ok": 4, "chat failed": 1},
        "tokens_total": {"prompt chat": 70, "completion chat": 30},
        "time_to_first_token_seconds_count": {"chat": 5},
        "time_to_first_token_seconds_sum": {"chat": 402},
        "queue_depth": {"chat": 7},
        "requests_in_flight": {"chat": 2},
        "gateways": {"": 1},
        "gateways_out_of_date": {},
        "replicas": {"chat serving": 1},
        "replicas_wanted": {"chat": 1, busy.ODD: 1},
        "replicas_unplaced": {busy.ODD: 1},
        "nodes": {"ready": 1, "cordoned": 2, "drained": 1, "lost": 1},
        "claimed_nodes": {"hold": 1, "health": 1, "slurm": 1},
        "gpus": {
            "h100 used": 1,
            "h100 free": 1,
            "h100 slurm": 2,
            "h100 out_of_service": 5,
            "unknown unusable": 1,
        },
        "domain_power_cap_watts": {"rack:r1": 10000},
        "domain_power_usable_watts": {"rack:r1": 9000},
        "slurm_pending_jobs": {"": 4},
        "slurm_pending_gpus": {"": 12},
        "slurm_requeues_total": {"": 2},
        "holds": {"empty": 1},
        "domain_held": {"rack:r2": 1},
        "slurm_nodes": {"lending": 1, "unknown": 1},
        "operation_failures_total": {"InstallEngine": 1},
        "problems": {
            "model_unplaced critical": 1,
            "node_silent critical": 1,
            "node_unhealthy critical": 1,
            "certificate_not_renewed warning": 1,
        },
    }
    assert {name: above_zero(found[name]) for name in expected} == expected
    buckets = found["time_to_first_token_seconds_bucket"]
    assert [buckets[f"{edge} chat"] for edge in ("0.05", "0.1", "2.5", "300.0", "+Inf")] == [0, 3, 4, 4, 5]
    assert found["domain_power_watts"]["rack:r1"] == 800
    assert found["domain_power_measured_watts"] == {"rack:r1": 650, "pdu:p1": 650, "pdu:p2": 650}
    assert found["requests_total"][f"{busy.ODD} failed"] == 0


def test_another_server_on_the_store_gives_the_same_and_no_node_is_named(filled):
    other = open_state(filled.config)
    assert metrics.exposition(other) == metrics.exposition(filled)
    assert b"gpu-" not in metrics.exposition(other)
    other.store.close()


def test_with_no_gateway_heard_the_queue_is_unknown_and_not_empty(filled):
    with filled.store.writing() as db:
        db.execute(delete(demand))
    found = read(filled)
    assert found["gateways"] == {"": 0}
    assert not found.keys() & {"queue_depth", "requests_in_flight"}


def test_a_deleted_model_takes_its_series_along(filled):
    with filled.store.writing() as db:
        changes.delete(db, "ann", "chat")
    assert b'"chat"' not in metrics.exposition(filled)


def test_a_failure_is_counted_once_and_outlives_its_operation(filled):
    with filled.store.writing() as db:
        operations.finish(db, busy.fail_install(db))
        replica = replicas.of_model(db, "chat")[0].id
        replica_failures.fail(db, replica, "crashed", 1.0)
        replica_failures.fail(db, replica, "crashed", 1.0)
        operations.forget(db, time.time() + 1)
    assert above_zero(read(filled)["operation_failures_total"]) == {"InstallEngine": 2, "Replica": 1}


def test_only_certificates_that_someone_depends_on_count(filled):
    now = time.time()
    with filled.store.writing() as db:
        for key, role, name, days in (
            ("replaced", Role.NODE, "gpu-serving", -3),
            ("first", Role.NODE, "gpu-held", 0.5),
            ("revoked", Role.NODE, "gpu-sick", -2),
            ("unused", Role.NODE, "never-joined", -1),
            ("retired", Role.SERVER, "old-head", -8),
            ("expired", Role.GATEWAY, "edge", -1),
        ):
            certificates.record(db, key, Identity(role, name), now + days * 86400)
        certificates.revoke(db, Identity(Role.NODE, "gpu-sick"))
    ends = read(filled)["certificate_expiry_timestamp_seconds"]
    assert ends.pop("authority") == filled.authority.expires_at > now + 365 * 86400
    days = {role: (moment - now) / 86400 for role, moment in ends.items()}
    assert days == pytest.approx({"node": 0.5, "gateway": -1, "server": 30}, abs=0.2)


def test_more_nodes_cost_no_more_series_and_no_more_queries(filled):
    def cost():
        statements = []
        with filled.store.reading() as db:
            event.listen(db, "before_cursor_execute", lambda *call: statements.append(call[2]))
            return sum(len(each.samples) for each in metrics.measure(db, filled)), len(statements)

    before = cost()
    with filled.store.writing() as db:
        for number in range(100):
            busy.machine(db, f"more{number}", "r1")
    assert cost() == before


async def test_a_crowd_of_scrapers_shares_one_reading_until_it_is_old(filled, monkeypatch):
    readings = []
    monkeypatch.setattr(monitoring, "exposition", lambda it: readings.append(it) or metrics.exposition(it))
    monkeypatch.setattr(monitoring, "FRESH_FOR", 600.0)
    async with client(filled) as http:
        answers = await asyncio.gather(*(http.get("/metrics") for _ in range(20)))
        answers.append(await http.get("/metrics"))
        assert all('llmgw_nodes{state="lost"} 1.0' in answer.text for answer in answers)
        assert len(readings) == 1
        monkeypatch.setattr(monitoring, "FRESH_FOR", 0.0)
        await http.get("/metrics")
        assert len(readings) == 2


async def test_an_unreadable_store_fails_the_scrape_instead_of_giving_zeros_or_old_figures(
    filled, monkeypatch
):
    monkeypatch.setattr(monitoring, "FRESH_FOR", 0.0)
    async with client(filled) as http:
        assert (await http.get("/metrics")).status_code == 200
        await filled.store.write(lambda db: db.execute(text("ALTER TABLE holds RENAME TO elsewhere")))
        answer = await http.get("/metrics")
        assert answer.status_code == 503
        assert "llmgw_" not in answer.text and str(filled.config.state_dir) not in answer.text
        await filled.store.write(lambda db: db.execute(text("ALTER TABLE elsewhere RENAME TO holds")))
        assert (await http.get("/metrics")).status_code == 200


def test_discovery_lists_the_nodes_with_an_exporter_where_they_now_are(filled):
    with filled.store.writing() as db:
        busy.machine(db, "six", "r1", address="fd00::6", node_exporter=True)
        at_once(
            db,
            labels.prepare,
            "ann",
            ["six"],
            LabelRequest(set={"llmgw.io/rack": "r9"}, remove=["llmgw.io/pdu"]),
        )
        assert [group.model_dump() for group in exporters.targets(db)] == [
            {"targets": ["127.0.0.1:9100"], "labels": {"node": "gpu-serving", "rack": "r1", "pdu": "p1,p2"}},
            {"targets": ["[fd00::6]:9100"], "labels": {"node": "six", "rack": "r9"}},
        ]


def test_the_manual_names_every_metric(filled):
    manual = (CHECKOUT / "docs/reference/metrics.md").read_text()
    lines = metrics.exposition(filled).decode().splitlines()
    names = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert names and [name for name in names if f"`{name}`" not in manual] == []
