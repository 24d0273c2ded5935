"""Budgets at two real gateways and a real server."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import httpx
import openai
import pytest

from llmgw.clients.channel import dial_blocking
from llmgw.gateway.ledger_file import LedgerFile
from llmgw.proto import agent_api
from llmgw.proto.budgets import format_renewal, renewal
from llmgw.proto.traffic import TrafficReport
from llmgw.security.credentials import Credentials
from tests.support.fake_engine import recorded
from tests.support.two_gateways import EACH, HELLO, OVERSHOOT, WORKERS, two_gateways
from tests.support.waiting import until


@pytest.fixture(scope="module")
def site(tmp_path_factory, shared_cache):
    with two_gateways(tmp_path_factory.mktemp("budgets"), shared_cache) as site:
        yield site
        for name in ("server", *WORKERS):
            assert "Traceback" not in site.output(name)


@pytest.fixture(autouse=True)
def within_one_month():
    until(lambda: renewal("month", time.time()) - time.time() > 80, "the next month")


def test_busy_clients_at_both_gateways_get_all_of_a_budget_and_little_more(site):
    key = site.new_key("busy", budget="1k/month")
    tokens, refusals = site.spend(key, *["gateway", "edge"] * 4)
    print(f"8 clients got {tokens} of 1000 tokens")
    # A gateway may be a moment behind the other, though never by more than its share.
    assert 1000 <= tokens <= 1250
    renews = format_renewal(renewal("month", time.time()))
    assert set(refusals) == {
        f"the budget of key 'busy' (1,000 tokens a month) is spent; it renews at {renews}"
    }
    until(lambda: site.spent("busy") == tokens, "the server's count")


def test_the_official_clients_neither_sleep_nor_try_again(site):
    key, url, asked = site.new_key("none", budget="0/day"), site.urls["gateway"], []
    options = {"trust_env": False, "event_hooks": {"request": [asked.append]}}
    request = {"model": "chat", "messages": HELLO, "max_tokens": 3}
    http = openai.DefaultHttpxClient(**options)
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key, http_client=http) as client:
        with pytest.raises(openai.RateLimitError) as caught:
            client.chat.completions.create(**request)
        assert (caught.value.code, caught.value.type) == ("insufficient_quota", "insufficient_quota")
        assert 0 < int(caught.value.response.headers["retry-after"]) <= 86400
        with pytest.raises(openai.RateLimitError, match="is paused"):
            client.responses.create(model="chat", input="Hi", stream=True)
        assert [model.id for model in client.models.list()] == ["chat"]
    http = anthropic.DefaultHttpxClient(**options)
    with (
        anthropic.Anthropic(base_url=url, api_key=key, http_client=http) as client,
        pytest.raises(anthropic.RateLimitError) as caught,
    ):
        client.messages.create(**request)
    error = caught.value.body["error"]
    assert (error["type"], error["code"]) == ("rate_limit_error", "insufficient_quota")
    assert len(asked) == 4


def test_a_crowd_waits_for_an_open_request_that_may_use_all_that_is_left(site):
    key, before = site.new_key("crowd", budget="12/month"), len(recorded(site.engine.folder))
    with ThreadPoolExecutor(10) as pool:
        crowd = pool.map(lambda _: site.ask("gateway", key, gate="crowd").status_code, range(10))
        until(lambda: len(recorded(site.engine.folder)) > before, "the first request")
        (site.engine.folder / "crowd").touch()
        assert sorted(crowd) == [200] * 3 + [429] * 7


def test_the_wait_for_a_budget_is_in_the_request_log(site):
    key, before = site.new_key("patient", budget="12/month"), len(recorded(site.engine.folder))
    second = HTTPConnection(site.urls["gateway"].removeprefix("http://"))
    with ThreadPoolExecutor() as pool, closing(second):
        pool.submit(site.ask, "gateway", key, gate="patient")
        until(lambda: len(recorded(site.engine.folder)) > before, "the first request")
        body = json.dumps({"model": "chat", "messages": HELLO})
        second.request("POST", "/v1/chat/completions", body, {"x-api-key": key})
        # The gateway has one worker, which has then read the second request.
        assert site.ask("gateway", "wrong").status_code == 401
        (site.engine.folder / "patient").touch()
        id = second.getresponse().headers["x-request-id"]
    (row,) = until(lambda: [row for row in site.ctl("requests") if row["id"] == id], "its entry")
    assert row["status"] == 200
    assert 0 < row["queue_ms"] <= row["first_token_ms"] <= row["total_ms"]


def test_a_stream_that_its_client_leaves_counts_as_far_as_it_got(site):
    key = site.new_key("leaver", budget="2/month")
    body = {"model": "chat", "messages": HELLO, "stream": True, "fake": {"gate": "never"}}
    url = f"{site.urls['gateway']}/v1/chat/completions"
    with site.http.stream("POST", url, json=body, headers={"x-api-key": key}) as answer:
        assert answer.headers["x-budget-remaining-tokens"] == "2"
        next(line for line in answer.iter_lines() if "t0" in line)
    assert site.ask("gateway", key).status_code == 429
    (row,) = until(lambda: [row for row in site.get("/usage") if row["key"] == "leaver"], "the usage")
    assert site.spent("leaver") == row["prompt_tokens"] + row["completion_tokens"]


def test_a_budget_holds_with_the_server_killed_and_the_gateways_restarted(site):
    site.ctl("groups", "set", "lab", "--tokens", "400/month")
    site.admin.post("/accounts", {"login": "ana", "groups": ["lab"]})
    key = site.new_key("app", account="ana")
    rich = site.new_key("rich", budget="1M/month")
    assert [site.ask(at, key).status_code for at in ["gateway"] * 15 + ["edge"] * 10] == [200] * 25
    until(lambda: site.spent("lab") == 100, "the server's count")
    # The stream is in order, so a gateway that knows of this later use knows of that too.
    for here, there in (("gateway", "edge"), ("edge", "gateway")):
        probe = site.new_key(f"probe-{here}", budget="4/month")
        assert site.ask(here, probe).status_code == 200
        until(lambda there=there, probe=probe: site.ask(there, probe, status=400).status_code == 429)

    site.kill("server")
    first, (refusal,) = site.spend(key, "gateway")
    assert 150 <= first < 150 + EACH
    assert "reaches no server, and has spent its share of the budget of group 'lab'" in refusal
    assert [site.ask("edge", key).status_code for _ in range(10)] == [200] * 10

    with closing(LedgerFile(site.folder / "gateway", f"port-{httpx.URL(site.url).port}")) as file:
        until(lambda: ("group:lab", 60 + first) in [row[1:3] for row in file.read()[1]], "the disk")
    site.kill("gateway")
    site.kill("edge", signal.SIGTERM)
    site.start_gateways("gateway", "edge")
    second, _ = site.spend(key, "gateway", "edge", "edge", "edge")
    total = 100 + first + 10 * EACH + second
    print(f"with no server, clients got {total} of 400 tokens")
    assert 400 <= total <= 400 + OVERSHOOT
    assert {site.ask(at, rich).status_code for at in WORKERS} == {200}

    site.start_server()
    # All but the last second of the gateway that was killed.
    spooled = (total - first) / EACH
    until(lambda: sum(row["requests"] for row in site.get("/usage?account=ana")) >= spooled, "the spools")
    until(lambda: site.spent("lab") >= total, "the gateways' own counts")
    assert site.spent("lab") == total
    for at in WORKERS:
        until(lambda at=at: "(400 tokens a month) is spent" in site.ask(at, key).text, "the other's count")
    assert f"400/month {total} 0 " in " ".join(site.run("ctl", "groups", "list").stdout.split())
    assert f"group lab - spent 400/month {total} 0 " in " ".join(site.run("ctl", "budgets").stdout.split())

    site.ctl("groups", "set", "lab", "--tokens", "500/month")
    for at in WORKERS:
        until(lambda at=at: site.ask(at, key).status_code == 200, "the higher budget")


def test_the_status_names_a_gateway_of_the_first_release_once_there_is_a_budget(site):
    site.new_key("any", budget="1k/day")
    # The two calls as 0.1.0 makes them: no pieces, and no word of its table.
    with dial_blocking(site.agent_api, Credentials(site.folder / "edge" / "gateway" / "pki")) as channel:
        next(channel.unary_stream(agent_api.ROUTES)(b""))
        channel.unary_unary(agent_api.TRAFFIC)(TrafficReport(sender="old").model_dump_json().encode())
    (problem,) = [each for each in site.get("/status") if each["kind"] == "gateway_out_of_date"]
    assert problem["subject"] == "gateway edge"
    assert "enforces no token budgets" in problem["what"]
