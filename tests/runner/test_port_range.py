"""The port that a runner listens on."""

import socket

import pytest
from pydantic import ValidationError

from llmgw.agent.ledger import Entry
from llmgw.agent.runners import Runners
from llmgw.proto.agent_config import MachineSettings
from llmgw.proto.ports import RUNNER_PORTS, PortRange
from tests.support.cluster import free_port


def test_the_default_lies_among_the_ports_that_the_first_release_needed_open(site):
    assert site.ready().status.port in RUNNER_PORTS.numbers
    assert set(RUNNER_PORTS.numbers) < set(range(32768, 61000))


def test_a_runner_finds_the_one_free_port_and_the_next_says_that_none_is_left(site):
    first = free_port()
    while (last := free_port()) != first + 1:
        first = last
    with socket.create_server(("127.0.0.1", first)):
        assert site.ready(ports=(first, last)).status.port == last
        late = site.prepare("r2", ports=(first, last)).start()
        assert late.process.wait(60) == 1
    assert f"every port in {first}-{last} is in use" in late.stderr and "runner_ports" in late.stderr


def test_a_runner_outside_the_range_is_left_alone_and_moves_into_it_when_it_is_revived(site):
    runners, old, new = Runners(site.folder), free_port(), free_port()
    runners.ledger.claim("r1", Entry(model="m"), {})
    runner = site.ready(folder=runners.folder("r1"), ports=(old, old))
    try:
        runners.revive("127.0.0.1", PortRange(new, new))
        assert (runner.process.poll(), runner.status.port) == (None, old)
        runner.process.kill()
        runner.process.wait()
        runners.revive("127.0.0.1", PortRange(new, new))
        assert runner.status.port == new
    finally:
        runners.halt_all()


@pytest.mark.parametrize("given", ["7000-7009", " 7000 - 7009 ", "7000:7009", "7000\u20137009"])
def test_a_range_is_read_as_people_and_firewalls_write_it(given):
    assert MachineSettings(runner_ports=given).runner_ports == "7000-7009"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("many", "write FIRST-LAST"),
        ([7000, 7009], "write FIRST-LAST"),
        ("7009-7000", "lower port first"),
        ("80-90", "between 1024 and 65535"),
        ("65000-66000", "between 1024 and 65535"),
        ("60000-61000", "where engines meet"),
        (62999, "where engines meet"),
    ],
)
def test_a_bad_range_is_refused_with_the_cause(given, words):
    with pytest.raises(ValidationError, match=words):
        MachineSettings(runner_ports=given)
