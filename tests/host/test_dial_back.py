"""The parts of `node add`'s dial that need no firewall. tests/hosts/test_firewall.py has real ones."""

import asyncio
import subprocess
import sys
from ipaddress import ip_network

import pytest

from llmgw.activities.control import dialling
from llmgw.host.firewall import Opening, zone_of
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.onboarding import Listening, Setup
from llmgw.proto.ports import RUNNER_PORTS
from tests.support.cluster import free_port

ZONES = """\
internal
  interfaces: eth1 bond0
public (default)
  interfaces: eth0
work
  sources: ipset:admins 02:00:00:00:00:01 fd00::/64 127.1.0.0/16
"""


@pytest.mark.parametrize(
    ("source", "interface", "zone"),
    [
        ("127.1.2.3", "bond0", "work"),
        ("127.2.0.1", "bond0", "internal"),
        ("127.0.0.0/8", "eth0", "public"),
        ("::1", "eth2", None),
    ],
)
def test_firewallds_zone_is_that_of_the_source_and_else_that_of_the_interface(source, interface, zone):
    assert zone_of(Opening(ip_network(source), interface, RUNNER_PORTS), ZONES) == zone


@pytest.mark.parametrize(("said", "right"), [(b"hello", True), (b"SSH-2.0", False), (b"", False)])
async def test_only_the_machines_own_greeting_counts(said, right):
    def greet(_, writer):
        writer.write(said)
        writer.close()

    port, closed = free_port(), free_port()
    async with await asyncio.start_server(greet, "127.0.0.1", port):
        failures = await dialling.failures(Listening(host="127.0.0.1", ports=[port, closed]), "hello")
    stranger = [] if right else [f"127.0.0.1:{port} (something else answers there)"]
    assert failures == [*stranger, f"127.0.0.1:{closed} (Connection refused)"]


async def test_a_node_greets_one_caller_after_its_command_has_returned():
    config = AgentConfig(node="n1", servers=["127.0.0.1"], runner_ports=f"{(port := free_port())}")
    command = [sys.executable, "-m", "llmgw.activities.node.setup", "listen", ""]
    said = subprocess.check_output(
        command, input=Setup(config=config, run="hello").model_dump_json(), text=True
    )
    listening = Listening.model_validate_json(said)
    assert listening == Listening(host="127.0.0.1", ports=[port])
    assert await dialling.failures(listening, "hello") == []
    assert await dialling.failures(listening, "hello") != []
