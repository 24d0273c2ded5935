import socket

from llmgw.agent.ledger import Entry, Ledger
from llmgw.host import rendezvous


def test_a_replica_keeps_its_port_and_shares_it_with_no_replica_and_no_listener(tmp_path):
    ledger = Ledger(tmp_path)
    for name in "ab":
        ledger.claim(name, Entry(model="m"), {})
    busy = rendezvous.free_port(())
    with socket.create_server(("127.0.0.1", busy + 13)):
        ports = [ledger.port_of(name, rendezvous.free_port) for name in "ab"]
    assert len({busy, *ports}) == 3
    assert [Ledger(tmp_path).port_of(name, rendezvous.free_port) for name in "ab"] == ports


def test_the_fabrics_address_is_that_of_its_first_adapter_to_have_one(tmp_path):
    for folder in ("mlx5_0/device/net/absent0", "mlx5_1/device/net/lo"):
        (tmp_path / folder).mkdir(parents=True)
    assert rendezvous.fabric_address(["mlx5_0"], tmp_path) is None
    assert rendezvous.fabric_address(["mlx5_0", "mlx5_1:1"], tmp_path) == "127.0.0.1"
