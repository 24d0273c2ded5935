import errno

import pytest

from llmgw.agent.ledger import Entry, LedgerState
from llmgw.host import health
from llmgw.host.health import BaselineFile
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import Reading, parse
from llmgw.util.errors import Refused
from tests.support.nvidia import gpus, report

BROKEN = Fault("nvidia-smi failed", "Mend it")


def reading(cards):
    return parse(report(cards))


@pytest.fixture
def poll(tmp_path):
    """Each poll is by a new agent, so all that it knows comes from the disk."""
    return lambda seen: BaselineFile(tmp_path).update(reading(seen) if isinstance(seen, list) else seen)


def test_the_last_known_gpus_stay_listed_while_nvidia_smi_fails(poll):
    healthy = poll(gpus(2))
    failing = poll(BROKEN)
    assert (failing.gpus, failing.faults) == (healthy.gpus, [BROKEN])
    assert poll(gpus(2)).faults == []


def test_a_gpu_that_disappears_is_a_problem_and_the_others_keep_their_index(poll):
    first, second, third = gpus(3)
    healthy = poll([first, second, third])
    verdict = poll([first, third])
    assert [(gpu.index, gpu.uuid) for gpu in verdict.gpus] == [
        (0, first.uuid),
        (1, second.uuid),
        (2, third.uuid),
    ]
    assert [bool(gpu.unusable) for gpu in verdict.gpus] == [False, True, False]
    (fault,) = verdict.faults
    assert second.uuid in fault.detail and "--accept-gpus" in fault.fix
    assert poll([first, second, third]) == healthy


def test_losing_the_driver_and_every_gpu_never_reads_as_having_none(poll):
    poll(gpus(2))
    verdict = poll(Reading())
    assert len(verdict.gpus) == len(verdict.faults) == 2


def test_a_lost_gpu_that_is_still_listed_is_not_counted_twice(poll):
    poll(gpus(1))
    verdict = poll(gpus(1, uuid=None, name=None))
    assert len(verdict.gpus) == len(verdict.faults) == 1


def test_a_value_that_is_missing_for_one_poll_changes_nothing(poll):
    assert poll(gpus(1)).gpus == poll(gpus(1, power_limit=None, memory=None, addressing="ATS")).gpus


def test_only_new_ecc_errors_count_and_they_outlast_a_reboot_until_accepted(poll, tmp_path):
    assert poll(gpus(1, ecc_aggregate=5)).faults == []
    assert "2 new uncorrectable" in poll(gpus(1, ecc_volatile=2, ecc_aggregate=7)).faults[0].detail
    assert poll(gpus(1, ecc_aggregate=7)).faults
    BaselineFile(tmp_path).accept(reading(gpus(1, ecc_aggregate=7)), {})
    assert poll(gpus(1, ecc_aggregate=7)).faults == []


def test_errors_after_a_counter_was_reset_are_new(poll):
    counts = [3, 0, 1, 0]
    found = [bool(poll(gpus(1, ecc_volatile=count, ecc_aggregate=None)).faults) for count in counts]
    assert found == [False, False, True, False]


def test_accepting_renumbers_all_but_the_gpus_that_replicas_hold(tmp_path):
    first, _, third = cards = gpus(3)
    agent = BaselineFile(tmp_path)
    agent.update(reading(cards))
    book = LedgerState(replicas={"r": Entry(model="chat", gpus={third.uuid: 2})})
    (spare,) = gpus(1, machine=9)
    now = reading([first, third, spare])
    assert len(agent.update(now).gpus) == 4
    BaselineFile(tmp_path).accept(now, book.held_gpus())
    verdict = agent.update(now)
    assert ([gpu.uuid for gpu in verdict.gpus], verdict.faults) == ([first.uuid, spare.uuid, third.uuid], [])


def test_a_failing_driver_cannot_be_accepted_but_an_absent_one_can(poll, tmp_path):
    absent = Fault("no nvidia-smi", "Install it", may_be_meant=True)
    with pytest.raises(Refused, match="nothing to accept"):
        BaselineFile(tmp_path).accept(BROKEN, {})
    assert poll(absent).faults == [absent]
    BaselineFile(tmp_path).accept(absent, {})
    assert (poll(absent).faults, poll(BROKEN).faults) == ([], [BROKEN])
    poll(gpus(1))
    assert poll(absent).faults == [absent]


def test_a_damaged_record_is_a_problem_and_is_not_overwritten(poll, tmp_path):
    (tmp_path / "gpus.json").write_text("{")
    for _ in range(2):
        verdict = poll(gpus(1))
        assert len(verdict.gpus) == 1 and "damaged" in verdict.faults[0].detail


def test_on_a_full_disk_the_agent_still_remembers_its_gpus(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(health, "write_atomic", full)
    agent = BaselineFile(tmp_path)
    assert agent.update(reading(gpus(2))).faults == []
    assert "disappeared" in agent.update(reading(gpus(1))).faults[0].detail
