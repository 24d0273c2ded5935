import pytest

from llmgw.host import network
from llmgw.proto.agent_config import MachineSettings
from llmgw.util.errors import Unavailable


def address(**settings):
    return network.management_address(MachineSettings(**settings), "127.0.0.1:7443")


def test_mgmt_addr_comes_before_mgmt_if_and_that_before_the_route():
    assert address(mgmt_addr="127.0.0.9", mgmt_if="absent0") == "127.0.0.9"
    with pytest.raises(Unavailable, match=r"absent0, which has no address.*lo"):
        address(mgmt_if="absent0")
    assert address(mgmt_if="lo") == address() == "127.0.0.1"


@pytest.mark.parametrize(
    ("interface", "expected"),
    [("docker0", "10.0.0.5"), ("br-0123456789ab", "10.0.0.5"), ("br-mgmt", "172.17.0.1")],
)
def test_a_docker_bridge_is_never_the_management_address(monkeypatch, interface, expected):
    monkeypatch.setattr(network, "address_towards", lambda _: "172.17.0.1")
    monkeypatch.setattr(network, "interface_addresses", lambda: {interface: ["172.17.0.1"]})
    monkeypatch.setattr(network, "own_address", lambda: "10.0.0.5")
    assert address() == expected
