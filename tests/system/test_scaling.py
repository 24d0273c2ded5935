"""Load and usage, from real requests through the gateway's reports to replicas and `ctl usage`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.traffic import TrafficReport
from llmgw.security.credentials import Credentials
from tests.support.cluster import Cluster, chat_model
from tests.support.waiting import until

RANGE = {"min": 0, "max": 2, "target": 1, "up_after": "1s", "down_after": "1h"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("scaling"), shared_cache) as cluster:
        cluster.start().apply(chat_model(aliases=["small"], replicas=RANGE))
        yield cluster


def status_with(cluster, key):
    return httpx.get(f"{cluster.url}/models", headers={"x-api-key": key}, trust_env=False).status_code


def test_a_model_wakes_from_zero_grows_and_shrinks_and_every_request_is_counted(cluster):
    key = cluster.ctl("keys", "create", "=app", "--models", "chat")["key"]
    client = cluster.client(key)
    until(lambda: status_with(cluster, key) == 200, "the key")
    assert cluster.replicas() == []

    def ask(model="chat"):
        return client.completions.create(model=model, prompt="1, 2, 3,", max_tokens=4, temperature=0).usage

    used, enough = [ask("small")], threading.Event()
    assert len(cluster.replicas()) == 1

    def keep_asking():
        while not enough.is_set():
            used.append(ask())

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking) for _ in range(2)]
        try:
            until(lambda: cluster.get("/models")[0]["replicas"] == 2, "growth")
        finally:
            enough.set()
    assert [each.exception() for each in clients] == [None, None]
    until(lambda: len(cluster.replicas(state="serving")) == 2, "the second replica")

    # Only now, so that a slow machine cannot see it shrink before the test has seen it grown.
    cluster.apply(chat_model(aliases=["small"], replicas=RANGE | {"down_after": "2s"}), flags=["--no-wait"])
    until(lambda: cluster.get("/models")[0]["state"] == "stopped", "no replica to be left")
    assert cluster.replicas() == []
    told = [each["what"] for each in cluster.admin.get("/events", model="chat", kind="system")]
    steps = [what.removeprefix("scaled model chat ") for what in told if what.startswith("scaled")]
    assert [step.partition(":")[0] for step in steps] == ["from 0 to 1", "from 1 to 2", "from 2 to 0"]

    prompt, completion = sum(u.prompt_tokens for u in used), sum(u.completion_tokens for u in used)
    counts = {"requests": len(used), "prompt_tokens": prompt, "completion_tokens": completion}
    counts["cached_tokens"] = cached = sum(u.prompt_tokens_details.cached_tokens for u in used)
    assert cluster.ctl("usage", "--since", "1h") == [
        {"key": "=app", "account": None, "model": "chat", **counts}
    ]
    assert cluster.ctl("usage", "--until", "1h") == []
    assert cluster.run("ctl", "usage", "--csv").stdout.splitlines() == [
        "key,account,model,requests,prompt_tokens,completion_tokens,cached_tokens",
        f"'=app,,chat,{len(used)},{prompt},{completion},{cached}",
    ]


def test_the_gateway_refuses_the_key_of_a_removed_account(cluster):
    cluster.admin.post("/accounts", {"login": "ann"})
    key = cluster.admin.post("/keys", {"name": "app", "account": "ann"})["key"]
    until(lambda: status_with(cluster, key) == 200, "the key")
    cluster.admin.delete("/accounts/ann")
    until(lambda: status_with(cluster, key) == 401, "the revocation")


def test_only_a_gateway_may_report_traffic_and_only_what_can_be_read(cluster):
    report = TrafficReport(sender="test").model_dump_json().encode()
    for folder, body, code in (
        (cluster.node_dir("n1"), report, grpc.StatusCode.PERMISSION_DENIED),
        (cluster.folder, report, grpc.StatusCode.PERMISSION_DENIED),
        (cluster.folder / "gateway", b'{"sender": 1}', grpc.StatusCode.INVALID_ARGUMENT),
    ):
        with dial_blocking(cluster.agent_api, Credentials(folder / "pki")) as channel:
            with pytest.raises(grpc.RpcError) as caught:
                channel.unary_unary(agent_api.TRAFFIC)(body, timeout=60)
            assert caught.value.code() == code
