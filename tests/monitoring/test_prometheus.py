"""What is in deploy/, against a real Prometheus that scrapes the real application and a real node exporter."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest
import yaml

from llmgw.api import metrics
from llmgw.control.access import accounts, personal_tokens
from llmgw.control.models import changes
from llmgw.proto.accounts import NewAccount, TokenRequest
from llmgw.proto.models import ModelSpec
from tests.support import prometheus
from tests.support.admin import ROOT
from tests.support.places import CHECKOUT
from tests.support.stored import at_once
from tests.support.waiting import until

pytestmark = pytest.mark.real

DEPLOY = CHECKOUT / "deploy"
RULES = [
    rule for group in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"] for rule in group["rules"]
]
DASHBOARD = json.loads((DEPLOY / "grafana.json").read_text())
VARIABLES = {"$job": "llmgw", "$model": ".+", "$__rate_interval": "1m"}
GROUPING = re.compile(r"\b(?:by|without|on|ignoring) \(([^)]*)\)")
OPERATORS = {"and", "or", "unless", "bool"}


@contextmanager
def listening(program, *flags):
    """Gives the address of a program that has chosen its own loopback port."""
    with psutil.Popen(
        [prometheus.programs() / program, "--web.listen-address=127.0.0.1:0", *flags]
    ) as process:

        def ports():
            assert process.poll() is None, f"{program} has ended"
            return [each.laddr.port for each in process.net_connections() if each.status == "LISTEN"]

        try:
            yield f"127.0.0.1:{until(ports, program)[0]}"
        finally:
            process.kill()


@pytest.fixture
def http(filled, serving, tmp_path):
    with filled.store.writing() as db:
        far = ModelSpec(name="far", endpoints=["http://127.0.0.1:1/v1"])
        at_once(db, changes.prepare_model, "test", far, None)
        accounts.add(db, "admin", NewAccount(login="metrics", role="viewer"))
        token = personal_tokens.create(db, ROOT, TokenRequest(name="discovery", account="metrics")).token
    (tmp_path / "llmgw.token").write_text(token + "\n")
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    collectors = (f"--collector.{name}" for name in ("disable-defaults", "cpu", "meminfo", "filesystem"))
    with ExitStack() as stack:
        admin = stack.enter_context(serving())
        exporter = stack.enter_context(listening("prometheus-node-exporter", *collectors))
        config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:9090", admin))
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        # Port 9100 is not this test's to take. Any other address is dropped, so a wrong one fails the test.
        config["scrape_configs"][1]["relabel_configs"] = [
            {"source_labels": ["__address__"], "regex": r"127\.0\.0\.1:9100", "action": "keep"},
            {"target_label": "__address__", "replacement": exporter},
        ]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        flags = (f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data")
        address = stack.enter_context(listening("prometheus", *flags))
        yield stack.enter_context(
            httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)
        )


def series(http, query):
    answer = http.get("/query", params={"query": query})
    assert answer.status_code == 200, f"{query}: {answer.text}"
    return [each["metric"] for each in answer.json()["data"]["result"]]


def selectors(query):
    bare = re.sub(r"\[\w+\]", "", GROUPING.sub("", query))
    found = re.findall(r"\b([a-zA-Z_]\w*)\b(\{[^}]*\})?(\s*\()?", bare)
    return [(name, matchers) for name, matchers, call in found if not call and name not in OPERATORS]


def check(http, query, shown=()):
    """Prometheus takes a missing metric or label for an empty one, so each is looked for by itself."""
    for variable, value in VARIABLES.items():
        query = query.replace(variable, value)
    result, groups = series(http, query), [set(re.findall(r"\w+", each)) for each in GROUPING.findall(query)]
    assert selectors(query), query
    for name, matchers in selectors(query):
        found = series(http, name + matchers)
        assert found, f"{name}{matchers} is not exported"
        has = set().union(*found)
        assert set().union(*groups, shown) <= has, f"{name} lacks a label that {query} uses"
        for label, values in re.findall(r'(\w+)[=!~]+"([^"]*)"', matchers):
            for value in values.split("|"):
                assert series(http, f'{name}{{{label}=~"{value}"}}'), f"{name} has no {label} {value}"
    assert all(set(shown) <= each.keys() for each in result), f"{query} drops a label that is shown"
    return result


def test_every_query_of_the_rules_and_the_dashboard_finds_what_it_names(http):
    def scraped():
        if (answer := http.get("/targets")).is_success:
            errors = [each["lastError"] for each in answer.json()["data"]["activeTargets"]]
            # On a busy machine, a scrape can miss its one second.
            assert not [error for error in errors if error and "deadline exceeded" not in error]
        with suppress(AssertionError):
            return len(series(http, "count_over_time((up == 1)[1m:1s]) >= 3")) == 2

    until(scraped, "three scrapes of both targets")
    (exporter,) = series(http, "node_memory_MemTotal_bytes")
    assert (exporter["node"], exporter["rack"], exporter["pdu"]) == ("gpu-serving", "r1", "p1,p2")

    for rule in RULES:
        check(http, rule["expr"], re.findall(r"\$labels\.(\w+)", str(rule["annotations"])))
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    assert len(targets) > 20
    for target in targets:
        assert check(http, target["expr"], re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])), target
    for variable in DASHBOARD["templating"]["list"][1:]:
        query, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert check(http, query, [label])

    for wrong, shown in (
        ("llmgw_nodez > 0", ()),
        ("llmgw_nodes or rate(llmgw_request_total[5m])", ()),
        ('llmgw_nodes{phase!="lost"}', ()),
        ('llmgw_nodes{state=~"lost|gone"}', ()),
        ("max by (rack) (llmgw_nodes)", ()),
        ("max(llmgw_nodes)", ["state"]),
    ):
        with pytest.raises(AssertionError):
            check(http, wrong, shown)

    raised = {
        *("LlmgwModelDown", "LlmgwReplicasUnplaced", "LlmgwQueueStanding", "LlmgwNodesSilent"),
        *("LlmgwNodesUnhealthy", "LlmgwSlurmHandoverStuck", "LlmgwCertificateNotRenewed"),
        "LlmgwOperationsStalled",
    }
    until(lambda: {each["alertname"] for each in series(http, "ALERTS")} >= raised, "the store's troubles")
    assert {each["alertname"] for each in series(http, "ALERTS")} == raised


def held(value):
    return f"{value}x70"


def rising(step):
    return f"0+{step}x70"


DAY = 86400
EXPIRY = "llmgw_certificate_expiry_timestamp_seconds"
SERVING, FIRST_TOKEN = 'llmgw_replicas{model="m",state="serving"}', "llmgw_time_to_first_token_seconds_bucket"
HEALTHY = {
    SERVING: held(2),
    'llmgw_replicas_wanted{model="m"}': held(2),
    'llmgw_replicas{model="asleep",state="serving"}': held(0),
    'llmgw_replicas_wanted{model="asleep"}': held(0),
    'llmgw_requests_total{model="m",outcome="ok"}': rising(100),
    'llmgw_requests_total{model="m",outcome="failed"}': rising(4),
    FIRST_TOKEN + '{model="m",le="10.0"}': rising(100),
    FIRST_TOKEN + '{model="m",le="30.0"}': rising(100),
    FIRST_TOKEN + '{model="m",le="+Inf"}': rising(100),
    'llmgw_queue_depth{model="m"}': "5x60 0 5x9",
    'llmgw_domain_power_watts{domain="rack:r1"}': held(9000),
    'llmgw_domain_power_cap_watts{domain="rack:r1"}': held(10000),
    'llmgw_operation_failures_total{kind="DrainNode"}': rising(1),
    'llmgw_slurm_nodes{phase="reclaiming"}': held(1),
    EXPIRY + '{role="node"}': held(15 * DAY),
    EXPIRY + '{role="authority"}': held(900 * DAY),
    'llmgw_problems{kind="gateway_silent",severity="critical"}': held(0),
    'llmgw_problems{kind="last_replica",severity="warning"}': held(1),
    "up{}": held(1),
}


def problem(kind, severity="critical"):
    return {f'llmgw_problems{{kind="{kind}",severity="{severity}"}}': held(1)}


TROUBLES = {
    "LlmgwLastReplicaDraining": problem("last_replica"),
    "LlmgwNeedsAttention": problem("weights_lost"),
    "LlmgwModelDown": {SERVING: held(0)},
    "LlmgwEndpointsDown": {'llmgw_endpoints{model="far",state="down"}': held(1)},
    "LlmgwModelDegraded": {SERVING: held(1)},
    "LlmgwReplicasUnplaced": {'llmgw_replicas_unplaced{model="m"}': held(1)},
    "LlmgwRequestsFailing": {'llmgw_requests_total{model="m",outcome="failed"}': rising(6)},
    "LlmgwFirstTokenSlow": {FIRST_TOKEN + '{model="m",le="10.0"}': rising(90)},
    "LlmgwQueueStanding": {'llmgw_queue_depth{model="m"}': held(1)},
    "LlmgwGroupBudgetRunningOut": problem("budget_low", "warning"),
    "LlmgwNoGateway": problem("gateway_silent"),
    "LlmgwGatewayOutOfDate": problem("gateway_out_of_date"),
    "LlmgwNodesSilent": problem("node_silent"),
    "LlmgwNodesUnhealthy": problem("node_unhealthy"),
    "LlmgwGpuFault": problem("gpu_fault"),
    "LlmgwNodeExporterDown": {'up{job="llmgw-nodes",node="gpu01"}': held(0)},
    "LlmgwDomainOverCap": {'llmgw_domain_power_watts{domain="rack:r1"}': held(10001)},
    "LlmgwHoldStillDraining": problem("hold_draining", "warning"),
    "LlmgwSlurmHandoverStuck": {'llmgw_slurm_nodes{phase="lending"}': held(1)},
    "LlmgwSlurmSetupFailing": problem("slurm_failed", "warning"),
    "LlmgwSlurmQueueUnread": problem("slurm_queue_unread", "warning"),
    "LlmgwSlurmJobsUnconfined": problem("slurm_unconfined", "warning"),
    "LlmgwServerDown": {'up{job="llmgw",instance="c"}': held(0)},
    "LlmgwOperationsStalled": {"llmgw_operations_waiting{}": held(1)},
    "LlmgwRestoreWaiting": problem("restore_waiting"),
    "LlmgwOperationsFailing": {'llmgw_operation_failures_total{kind="OnboardNode"}': "0x60 1x9"},
    "LlmgwCertificateNotRenewed": {EXPIRY + '{role="node"}': held(6 * DAY)},
    "LlmgwNotificationsFailing": problem("notify_failing", "warning"),
    "LlmgwSingleSignOnFailing": problem("sso_failing", "warning"),
    "LlmgwAccessEnding": problem("sso_access_ending", "warning"),
    "LlmgwAuthorityEnding": {EXPIRY + '{role="authority"}': held(80 * DAY)},
}


def case(values, alert=None):
    """Two servers report the same, and the alert must still fire once."""
    servers = [f'{{job="llmgw",instance="{name}",' for name in "ab"]
    given = {
        name if "job=" in name else name.replace("{", s): each
        for name, each in values.items()
        for s in servers
    }
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "65m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    inputs = [{"series": name, "values": each} for name, each in given.items()]
    return {
        "name": alert or "healthy",
        "interval": "1m",
        "input_series": inputs,
        "promql_expr_test": [firing],
    }


def promtool(*arguments, **more):
    done = subprocess.run([prometheus.programs() / "promtool", *arguments], capture_output=True, **more)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_each_alert_fires_for_its_own_trouble_and_none_for_a_healthy_cluster(tmp_path):
    assert TROUBLES.keys() == {rule["alert"] for rule in RULES}
    cases = [case(HEALTHY), *(case(HEALTHY | values, alert) for alert, values in TROUBLES.items())]
    file = tmp_path / "cases.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": cases}))
    promtool("test", "rules", file)


def test_the_metrics_follow_the_conventions_of_prometheus(filled):
    promtool("check", "metrics", input=metrics.exposition(filled))
