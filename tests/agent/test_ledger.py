from concurrent.futures import ThreadPoolExecutor

import pytest

from llmgw.agent.ledger import Entry, Ledger
from llmgw.agent.runners import Runners
from llmgw.util.errors import Refused, Unavailable

MEMORY = {"GPU-a": 80, "GPU-b": 80}


def on_a(share=None):
    return Entry(model="m", gpus={"GPU-a": 0}, gpu_memory=share)


def test_a_start_that_arrives_after_its_stop_is_refused_also_after_a_restart(tmp_path):
    Runners(tmp_path).stop("late")
    with pytest.raises(Refused, match="was stopped here"):
        Runners(tmp_path).start("late", on_a(), MEMORY, lambda _: pytest.fail("it must not get this far"))
    assert Ledger(tmp_path).read().replicas == {}


@pytest.mark.parametrize(("first", "second"), [(None, None), (None, 1), (1, None), (50, 31)])
def test_a_gpu_is_never_given_twice(tmp_path, first, second):
    Ledger(tmp_path).claim("one", on_a(first), MEMORY)
    with pytest.raises(Refused, match="GPU 0 has no room: it belongs to one"):
        Ledger(tmp_path).claim("two", on_a(second), MEMORY)


def test_shares_that_fit_are_given_and_a_repeated_claim_counts_once(tmp_path):
    ledger = Ledger(tmp_path)
    for replica, share in (("one", 50), ("one", 50), ("two", 30)):
        ledger.claim(replica, on_a(share), MEMORY)
    assert set(ledger.read().replicas) == {"one", "two"}


def test_a_stopping_replica_keeps_its_gpu_until_it_is_released(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.claim("one", on_a(), MEMORY)
    ledger.mark_stopped("one")
    with pytest.raises(Refused):
        ledger.claim("two", on_a(), MEMORY)
    ledger.release("one")
    ledger.claim("two", on_a(), MEMORY)
    assert list(ledger.read().replicas) == ["two"]


def test_of_claims_made_at_once_one_wins(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claims = [pool.submit(Ledger(tmp_path).claim, f"r{n}", on_a(), MEMORY) for n in range(16)]
    assert sum(claim.exception() is None for claim in claims) == 1


def test_a_damaged_ledger_never_reads_as_empty(tmp_path):
    (tmp_path / "ledger.json").write_text("{")
    with pytest.raises(Unavailable, match="damaged"):
        Ledger(tmp_path).claim("one", on_a(), MEMORY)
