"""One cluster, used as an operator and a client would use it."""

import math
import os
import signal
import socket

import httpx
import openai
import pytest

from llmgw.artifacts import weights
from llmgw.artifacts.cache import Cache
from tests.artifacts import reference
from tests.artifacts.models import ignore
from tests.artifacts.serving import SCRIPTS, cosine, encoder, originals
from tests.dashboard.browser import chromium
from tests.support.cluster import CHAT, EMBED, Cluster, alive, chat_model, gguf_of, tokens_in
from tests.support.waiting import until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    timings = {"engine_backoff": "0.1s"}
    with Cluster(tmp_path_factory.mktemp("serving"), shared_cache, timings=timings) as cluster:
        cluster.start(["n1"])
        # This one shares nothing with the server, so its engine and weights come through the agent API.
        cluster.issue("n2", own_cache=True)
        cluster.start_agent("n2")
        until(lambda: cluster.node("n2"))
        cluster.apply(chat_model(), {"name": "org/embed:v1.0", "source": EMBED})
        yield cluster


def test_the_official_client_chats(cluster):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = cluster.client().chat.completions.create(
        model="chat", messages=question, temperature=0, max_tokens=20
    )
    assert "Paris" in answer.choices[0].message.content
    assert answer.model == "chat"


def test_the_official_client_streams(cluster):
    chunks = list(cluster.stream(12))
    assert sum(bool(chunk.choices and chunk.choices[0].delta.content) for chunk in chunks) > 6
    assert tokens_in(chunks) == 12


def test_the_official_client_completes(cluster):
    answer = cluster.client().completions.create(
        model="chat", prompt="1, 2, 3, 4,", temperature=0, max_tokens=4
    )
    assert answer.choices[0].text.startswith(" 5")


def test_the_official_client_embeds_by_meaning(cluster):
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose again."]
    cat, kitten, rates = (
        each.embedding
        for each in cluster.client().embeddings.create(model="org/embed:v1.0", input=texts).data
    )
    assert len(cat) == 384
    assert math.dist(cat, kitten) < math.dist(cat, rates) - 0.3


def test_every_script_embeds_as_with_the_models_own_tokenizer(cluster, shared_cache, tmp_path):
    cache = Cache(shared_cache)
    weights.prepare(cache, weights.pin(cache, EMBED), ignore)
    folder = originals(cache, EMBED, tmp_path)
    config, tensors = reference.load(folder)
    ids = list(map(encoder(folder), SCRIPTS))
    answer = cluster.client().embeddings.create(model="org/embed:v1.0", input=SCRIPTS)
    assert answer.usage.prompt_tokens == sum(map(len, ids))
    for tokens, got in zip(ids, answer.data, strict=True):
        assert cosine(got.embedding, reference.token_embeddings(config, tensors, tokens).mean(0)) > 0.999


def test_models_are_listed_with_their_pinned_revision(cluster):
    assert {model.id for model in cluster.client().models.list()} >= {"chat", "org/embed:v1.0"}
    chat = next(model for model in cluster.ctl("models") if model["name"] == "chat")
    assert len(chat["source"].removeprefix(f"{CHAT}@").removesuffix(":Q8_0")) == 40


def test_applying_the_same_file_again_restarts_nothing(cluster):
    before = cluster.engine_pid()
    assert "unchanged" in "".join((done := cluster.apply(chat_model())).stdout + done.stderr)
    assert cluster.engine_pid() == before


def test_scaling_spreads_over_nodes_and_scaling_down_finishes_open_streams(cluster):
    cluster.run("ctl", "scale", "chat", 2)
    replicas = [replica for replica in cluster.ctl("replicas") if replica["model"] == "chat"]
    assert sorted(replica["shards"][0]["node"] for replica in replicas) == ["n1", "n2"]
    streams = [cluster.stream(80), cluster.stream(80)]
    assert {s.response.headers["x-llmgw-replica"] for s in streams} == {replica["id"] for replica in replicas}
    cluster.admin.post("/scale", {"model": "chat", "replicas": 1})
    assert [tokens_in(stream) for stream in streams] == [80, 80]
    cluster.run("ctl", "operations", "model/chat")
    assert sum(alive(replica["shards"][0]["pid"]) for replica in replicas) == 1


def test_a_crashed_engine_is_restarted(cluster):
    before = cluster.engine_pid()
    os.kill(before, signal.SIGKILL)
    until(lambda: [r for r in cluster.replicas(state="serving") if r["restarts"] == 1])
    assert cluster.engine_pid() != before
    assert cluster.answers()


def test_an_engine_that_cannot_start_fails_at_once_with_the_cause_and_keeps_its_log(cluster):
    done = cluster.apply(
        chat_model("broken", profiles=[{"args": ["--cache-type-k", "no-such-type"]}]), status=1
    )
    assert "--cache-type-k" in done.stderr
    (replica,) = cluster.replicas("broken")
    assert (replica["state"], replica["exit_code"], replica["restarts"]) == ("failed", 1, 0)
    assert (
        replica["detail"]
        == "the value of --cache-type-k is missing or wrong. Fix: correct or remove it in `args`"
    )
    assert "--cache-type-k" in replica["log_tail"]
    assert "--cache-type-k" in cluster.run("ctl", "logs", "broken").stdout
    cluster.run("ctl", "delete", "broken")
    assert cluster.replicas("broken") == []
    assert "Unsupported cache type: no-such-type" in cluster.run("ctl", "logs", replica["id"]).stdout


def test_logs_come_from_the_running_engine(cluster):
    assert cluster.answers()
    assert "eval time" in cluster.run("ctl", "logs", "chat").stdout


@pytest.mark.parametrize("scheme", ["file", "shared"])
def test_a_model_from_a_path_serves_until_it_is_deleted(cluster, shared_cache, tmp_path, scheme):
    (tmp_path / "my model.gguf").write_bytes(gguf_of(shared_cache, EMBED).read_bytes())
    cluster.apply({"name": scheme, "source": f"{scheme}:{tmp_path}/my model.gguf"})
    assert len(cluster.client().embeddings.create(model=scheme, input="Hi").data[0].embedding) == 384
    pid = cluster.engine_pid(scheme)
    cluster.run("ctl", "delete", scheme)
    assert not alive(pid)
    with pytest.raises(openai.NotFoundError):
        cluster.client().embeddings.create(model=scheme, input="Hi")


def test_a_models_state_follows_its_endpoints_with_no_request_sent(cluster):
    def model():
        return next(each for each in cluster.admin.get("/models") if each["name"] == "far")

    def attention():
        found = [each["what"] for each in cluster.admin.get("/status") if each["subject"] == "far"]
        return [what.partition(":")[0] for what in found]

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        cluster.apply({"name": "far", "endpoints": [dead]})
        until(lambda: model()["state"] == "failed", "the model to fail")
        assert model()["detail"].startswith(f"0 of 1 endpoints answer; {dead}: ")
        assert attention() == ["failed"]
        cluster.apply({"name": "far", "endpoints": [dead, cluster.url], "api_key": cluster.key})
        until(lambda: model()["endpoints_down"] == [dead], "one endpoint to answer")
        assert (model()["state"], attention()) == ("serving", ["endpoint down"])
    cluster.apply({"name": "far", "endpoints": [cluster.url], "api_key": cluster.key})
    assert (model()["state"], attention()) == ("serving", [])


def test_an_endpoints_model_is_routed_with_its_own_key(cluster):
    outside = {
        "name": "outside",
        "endpoints": [cluster.url],
        "api_key": cluster.key,
        "upstream_model": "chat",
    }
    cluster.apply(outside)
    assert cluster.answers("outside")
    assert cluster.key not in cluster.run("ctl", "models", "--json").stdout


def test_a_bad_model_in_a_file_changes_nothing(cluster):
    before = cluster.get("/models")
    done = cluster.apply(chat_model("good"), {"name": "bad", "source": "file:/etc/passwd"}, status=2)
    assert "model bad" in done.stderr
    assert cluster.get("/models") == before


def test_a_model_that_fits_nowhere_says_why(cluster):
    done = cluster.apply(chat_model("huge", profiles=[{"memory": "900TiB"}]), status=1)
    assert "2 nodes" in done.stderr
    assert "host memory" in done.stderr
    cluster.run("ctl", "delete", "huge")


def test_a_key_works_at_once_is_stored_hashed_and_can_be_revoked(cluster):
    key = cluster.ctl("keys", "create", "app")["key"]
    assert cluster.client(key).models.list().data
    stored = [*cluster.folder.glob("store/*"), *cluster.folder.glob("gateway/*.json")]
    assert len(stored) > 1
    assert not any(key.encode() in file.read_bytes() for file in stored)
    cluster.run("ctl", "keys", "revoke", "app")
    headers = {"Authorization": f"Bearer {key}"}
    until(lambda: httpx.get(f"{cluster.url}/models", headers=headers, trust_env=False).status_code == 401)


def test_temporals_web_ui_opens_behind_a_link_that_works_once(cluster):
    link = cluster.run("ctl", "dashboard").stdout.strip()
    with httpx.Client(base_url=cluster.admin_url, follow_redirects=True, trust_env=False) as browser:
        assert browser.get("/temporal").url.path == "/admin/sign-in"
        page = browser.get(f"{link}&next=/temporal")
        assert (page.status_code, page.url.path) == (200, "/temporal/")
        assert "<html" in page.text
        workflows = "/temporal/api/v1/namespaces/default/workflows"
        assert "reconcile" in browser.get(workflows).text
        elsewhere = {"Origin": "http://127.0.0.1:1"}
        assert "another site" in browser.post(f"{workflows}/reconcile/terminate", headers=elsewhere).text
        assert browser.get("/api/v1/nodes").status_code == 401
    assert httpx.get(link, trust_env=False).status_code == 401


@pytest.mark.long
def test_temporals_web_ui_tells_who_holds_a_rack_and_cancelling_there_releases_it(cluster):
    cluster.run("ctl", "label", "n2", "llmgw.io/rack=r2")
    held = cluster.run("ctl", "facility", "hold", "rack:r2", "--drain", "--reason", "new <b>PDU</b>")
    assert held.stderr.strip().endswith("no engine or job is left on its 1 node")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1500, "height": 1100})
        page.goto(cluster.run("ctl", "dashboard").stdout.strip())
        page.goto(f"{cluster.admin_url}/temporal/namespaces/default/workflows/hold%2Frack:r2")
        page.get_by_role("tab", name="User Metadata").click()
        page.frame_locator("iframe[src*='Hold']").get_by_text("Hold rack:r2").wait_for()
        details = page.frame_locator("iframe[src*='Reason']")
        details.get_by_text("Reason: new <b>PDU</b>").wait_for()
        assert "llmgw ctl facility release rack:r2" in details.locator("body").inner_text()
        page.get_by_role("button", name="Request Cancellation").click()
        page.get_by_role("button", name="Confirm").click()
        until(lambda: cluster.node("n2")["claims"] == [], "the release")
    refused = cluster.run("ctl", "cancel", "reconcile", status=1)
    assert "as long as the cluster" in refused.stderr


def test_dry_runs_say_what_would_happen_and_change_nothing(cluster):
    cluster.run("ctl", "label", "n2", "llmgw.io/rack=r2")
    cluster.run("ctl", "facility", "hold", "rack:r2")
    before = cluster.node("n1"), cluster.node("n2")
    for command, words in {
        "cordon n1": "n1 would be cordoned",
        "uncordon n2": "for hold:rack:r2",
        "label n1 llmgw.io/rack=r2": "n1 comes under hold:rack:r2",
        "scale chat 0": "stop",
        "facility release rack:r2": "Nothing",
        "keys allow --everyone --models caht": "did you mean",
    }.items():
        assert words in cluster.run("ctl", *command.split(), "--dry-run").stdout, command
    assert (
        "Slurm is not enabled" in cluster.run("ctl", "slurm", "reclaim", "n1", "--dry-run", status=1).stderr
    )
    for node in before:
        assert [cluster.node(node["id"])[key] for key in ("claims", "labels")] == [
            node["claims"],
            node["labels"],
        ]
    assert (len(cluster.replicas(state="serving")), cluster.get("/key-allowances")) == (1, [])
    cluster.run("ctl", "facility", "release", "rack:r2")


def test_staging_copies_weights_to_nodes_that_run_no_replica_cordoned_ones_too(cluster, shared_cache):
    source = f"{EMBED}:Q8_0"
    copy = cluster.node_dir("n2") / "cache" / "blobs" / gguf_of(shared_cache, source).name
    assert not copy.exists()
    cluster.run("ctl", "cordon", "n2")
    done = cluster.apply({"name": "later", "source": source, "replicas": 0}, flags=["--stage"])
    assert "the weights are on 2 nodes" in done.stderr
    assert copy.exists()
    assert cluster.replicas("later") == []
    cluster.run("ctl", "uncordon", "n2")
