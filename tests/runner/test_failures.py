"""What a runner does about a failure, and what it keeps out of the log."""

import json
import random

import pytest

from llmgw.proto.runner import LOG_FILE, LOG_PATH, LOG_TAIL_CHARS, STATUS_FILE
from llmgw.runner.redaction import Redactor
from tests.runner.logs import KV_CACHE, LOST_PEER, vllm_failure
from tests.support import fake_engine


def failing(site, log, script="cat said; exit 1", **spec):
    runner = site.prepare(command=["/bin/sh", "-c", script], engine="vllm", **spec)
    (runner.folder / "said").write_text(log)
    return runner.start()


def test_what_cannot_succeed_is_not_tried_again(site):
    status = failing(site, vllm_failure(KV_CACHE)).reaches("failed")
    assert (status.restarts, status.failure, status.exit_code) == (0, "node", 1)
    assert status.detail.startswith("KV cache too small") and "Fix: lower `context`" in status.detail


def test_an_unknown_failure_is_tried_four_times(site):
    status = failing(site, vllm_failure("NovelError: it")).reaches("failed")
    assert (status.restarts, status.failure) == (3, "transient")
    assert "after NovelError: it; see `llmgw ctl logs r1`" in status.detail


def test_an_engine_that_has_served_gets_all_its_tries(site):
    script = f"[ -e ran ] || {{ touch ran; exec {' '.join(fake_engine.COMMAND)}; }}; cat said; exit 1"
    runner = failing(site, vllm_failure(KV_CACHE), script)
    runner.reaches("ready")
    runner.ask(body={"fake": {"then": "die"}})
    status = runner.reaches("failed")
    assert (status.restarts, status.failure, "KV cache" in status.detail) == (3, "transient", True)


def test_an_engine_that_hangs_after_its_error_says_why(site):
    runner = failing(site, vllm_failure(KV_CACHE), "cat said; exec sleep 600", load_timeout=2)
    assert runner.reaches("failed").detail.startswith("KV cache too small")


def test_a_rank_that_lost_its_peer_leaves_the_peer_time_to_fail_first(site):
    runner = failing(site, vllm_failure(LOST_PEER), rank=1, backoff=0.2)
    assert runner.reaches("backoff").detail.startswith("rank 1: it lost another rank")
    status = runner.reaches("failed")
    assert (status.failure, status.restarts) == ("peer", 0)


def test_a_log_with_no_cause_gives_its_end(site):
    status = failing(site, "x" * 100_000 + "end", max_crashes=1).reaches("failed")
    assert status.log_tail == "x" * (LOG_TAIL_CHARS - 3) + "end"


def test_a_secret_reaches_neither_the_log_nor_the_status(site):
    env = {"HF_TOKEN": "hf_0123456789", "LEVEL": "1", "OURS": "not-a-secret"}
    log = vllm_failure("OSError: hf_0123456789 was refused 1 time by not-a-secret")
    script = "cat said; printf hf_01234; sleep 0.2; echo 56789; exit 1"
    runner = failing(site, log, script, env=env, secrets=["HF_TOKEN", "LEVEL"], max_crashes=1)
    assert "${HF_TOKEN} was refused 1 time by not-a-secret" in runner.reaches("failed").detail
    in_memory = json.load(runner.ask(LOG_PATH, credentials=site.server))["text"]
    assert in_memory.endswith("\n${HF_TOKEN}\n")
    files = [(runner.folder / name).read_text() for name in (LOG_FILE, STATUS_FILE, "stderr")]
    assert not [text for text in (in_memory, *files) if "hf_01234" in text]


SECRETS = {"A": "swordfish", "B": "swordfish-and-more", "PIN_KEY": "4711", "LEVEL": "INFO", "EMPTY": ""}
SECRETS["PEM"] = 'first "line"\nsecond line'


@pytest.mark.parametrize(
    ("printed", "logged"),
    [
        ("swordfish-and-more swordfish-and swordfis\n", "${B} ${A}-and swordfis\n"),
        ("sswordfishswordfish, 4711\n", "s${A}${A}, ${PIN_KEY}\n"),
        ("INFO LEVEL=INFO {'LEVEL': 'INFO'}\n", "INFO LEVEL=${LEVEL} {'LEVEL': '${LEVEL}'}\n"),
        ('E first "line"\nE second line\n', "E ${PEM}\nE ${PEM}\n"),
        (json.dumps(SECRETS["PEM"]) + repr(SECRETS["PEM"]), "\"${PEM}\"'${PEM}'"),
        ("killed at swordfish-and", "killed at ${...}"),
    ],
)
def test_secrets_are_hidden_wherever_the_reads_end(printed, logged):
    chance = random.Random(1)
    for longest_read in (1, 2, 5, 9, 1000) * 10:
        redactor, rest, output = Redactor(SECRETS), printed.encode(), b""
        while rest:
            size = chance.randint(1, longest_read)
            output, rest = output + redactor.feed(rest[:size]), rest[size:]
        assert (output + redactor.finish()).decode() == logged
