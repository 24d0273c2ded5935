"""`node add` against real firewalls, each as it comes. The tests share one machine, and build on each other."""

import json
import re

import pytest

from llmgw.proto.ports import RUNNER_PORTS
from tests.support import host_root
from tests.support.cluster import chat_model
from tests.support.hosts import Lab
from tests.support.room import room_in
from tests.support.waiting import until

pytestmark = pytest.mark.long

NFTABLES = """
table inet site {
    chain incoming {
        type filter hook input priority 0; policy drop
        ct state established,related accept
        iif lo accept
        tcp dport 22 accept
    }
}
table ip later {
    chain input {
        type filter hook input priority 10
        tcp dport 1024-65535 ct state new reject with tcp reset
    }
}
"""
IPTABLES = "iptables -A INPUT -p tcp --syn ! --dport 22 -j REJECT"


class FirewallLab(Lab):
    system = host_root.DEBIAN_13_FULL


@pytest.fixture(scope="module")
def room(hosts_can_run, tmp_path_factory, shared_cache):
    with FirewallLab(tmp_path_factory.mktemp("firewall")) as lab:
        lab.boot("n1")
        with room_in(lab, shared_cache) as room:
            yield room


@pytest.fixture
def host(room):
    return room.lab.hosts[0]


def add(room, *flags, status=0):
    return room.add(room.lab.hosts[0], "--no-node-exporter", "--serve", *flags, status=status).stderr


def runner(host):
    return json.loads(host.run("cat /var/lib/llmgw-agent/replicas/*/status.json").stdout)


def run_the_printed_rule(host, said):
    (rule,) = set(re.findall(r":\s+(sudo .*)$", said, re.MULTILINE))
    done = host.ssh(rule)
    assert done.returncode == 0, done.stderr


def test_firewallds_default_zone_stops_the_command_and_the_printed_rule_lets_a_model_serve(room, host):
    host.run("systemctl enable --now firewalld")
    said = add(room, status=1)
    assert f"cannot reach {host.address}:" in said and "runs firewalld" in said
    assert not room.node("n1")
    until(lambda: ":59" not in host.run("ss -Hltn").stdout, "the ports to be free again", 30)
    run_the_printed_rule(host, said)
    said = add(room)
    assert "warning: a replica" not in said and "on TCP 7444" in said
    run_the_printed_rule(host, said)
    room.apply(chat_model())
    assert room.answers()
    assert runner(host)["port"] in RUNNER_PORTS.numbers
    host.reboot()
    until(room.answers, "the model, behind the rule that firewalld kept", 300)


def test_another_range_needs_its_own_rule_in_the_zone_that_has_the_server(room, host):
    host.run(f"firewall-cmd --zone=work --add-source={room.lab.address}/28")
    host.run("firewall-cmd --zone=work --add-port=7000/tcp")
    said = add(room, "--runner-ports", "7000-7009", status=1)
    assert f"{host.address}:7009" in said and "--zone=work" in said
    assert "ignored: runners:" in add(room, "--runner-ports", "7000-7009", "--ignore-checks")
    run_the_printed_rule(host, said)
    assert "still listen outside 7000-7009" in add(room)
    host.run(f"kill -KILL {runner(host)['runner_pid']}")
    until(lambda: runner(host)["port"] in range(7000, 7010), "the runner to move")
    until(room.answers, "the model on its new port", 300)


def test_a_node_on_a_fabric_is_told_the_rule_for_its_peers(room, host):
    host.write("/srv/ib/mlx5_0/ports/1/state", "4: ACTIVE\n")
    host.run("firewall-cmd --reload; systemd-run --unit=rank python3 -m http.server 45000 --directory /mnt")
    until(lambda: ":45000 " in host.run("ss -Hltn").stdout, "the rank")
    (peer,) = room.lab.boot("peer")
    dial = f"true </dev/tcp/{host.address}/45000"
    assert peer.run(dial, check=False).returncode
    said = add(room, "--ib-root", "/srv/ib", "--fabric", "ib:mlx5_0", "--runner-ports", "")
    assert "warning: a replica on several nodes" in said
    run_the_printed_rule(host, said)
    peer.run(dial)
    add(room, "--fabric", "")


def test_a_range_that_is_used_up_is_only_a_warning(room, host):
    host.run("systemd-run --unit=squatter python3 -m http.server 46000 --directory /mnt")
    until(lambda: ":46000 " in host.run("ss -Hltn").stdout, "the other program")
    assert "every port in 46000-46000 is in use" in add(room, "--runner-ports", "46000")
    add(room, "--runner-ports", "", "--no-serve")


@pytest.mark.parametrize(
    ("name", "on", "off"),
    [
        ("ufw", "ufw allow ssh; ufw deny 1024:65535/tcp; ufw --force enable", "ufw disable"),
        ("nftables", f"nft -f - <<'END'{NFTABLES}END", "nft flush ruleset"),
        ("iptables", IPTABLES, "iptables -F"),
    ],
    ids=["ufw", "nftables", "iptables"],
)
def test_each_other_firewall_gets_its_own_rule(room, host, name, on, off):
    host.run("systemctl disable --now firewalld; nft flush ruleset")
    host.run(on)
    try:
        said = add(room, status=1)
        assert f"runs {name}" in said
        run_the_printed_rule(host, said)
        add(room)
    finally:
        host.run(off)


def test_an_address_that_only_the_node_itself_has_is_not_blamed_on_a_firewall(room, host):
    host.run("nft flush ruleset; ip address add 10.77.9.9/32 dev lo")
    for address in ("127.0.0.2", "10.77.9.9"):
        said = add(room, "--mgmt-addr", address, status=1)
        assert f"cannot reach {address}:" in said and "--mgmt-addr" in said and "sudo" not in said
    add(room, "--mgmt-addr", address, "--no-serve")
