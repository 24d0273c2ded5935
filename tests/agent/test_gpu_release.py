import os

import pytest

from llmgw.agent.gpu_release import still_held
from llmgw.agent.ledger import Entry, LedgerState
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import parse
from tests.support.nvidia import gpus, report

RUNNING, ENDED, GIB = os.getpid(), 2**22 + 1, 2**30
UUID = gpus(1)[0].uuid


@pytest.mark.parametrize(
    ("card", "foreign", "neighbour", "held"),
    [
        ({}, 0, 0, False),
        ({"unlisted_memory": 600}, 0, 0, False),
        ({"unlisted_memory": 9000}, 0, 0, True),
        ({"unlisted_memory": 9000}, 9 * GIB, 0, False),
        ({"processes": {ENDED: 300}}, 0, 0, True),
        ({"processes": {ENDED: None}, "memory": None}, 0, 0, True),
        ({"processes": {RUNNING: 9000}}, 0, 0, False),
        ({"processes": {RUNNING: 9000, ENDED: 300}}, 0, 20 * GIB, True),
        ({"processes": {ENDED: 9000}}, 0, 9 * GIB, False),
        ({"processes": {ENDED: 18000}}, 0, 9 * GIB, True),
    ],
)
def test_a_stop_waits_for_memory_that_no_other_program_accounts_for(card, foreign, neighbour, held):
    book = LedgerState(replicas={"r": Entry(model="m", gpus={UUID: 0}, foreign_memory={UUID: foreign})})
    if neighbour:
        book.replicas["other"] = Entry(model="m", gpus={UUID: 0}, gpu_memory=neighbour)
    assert bool(still_held("r", book, parse(report(gpus(1, **card))))) == held


def test_a_failing_nvidia_smi_is_not_free():
    assert "nvidia-smi broke" in still_held("r", LedgerState(), Fault("nvidia-smi broke", "Reboot"))
