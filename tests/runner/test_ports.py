"""Who reaches an engine's TCP ports. The engine is a program that listens on every address, as PyTorch does."""

import errno
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest

from llmgw.host.socket_hook import hooked_thread
from tests.support.cluster import LLMGW
from tests.support.namespaces import Network
from tests.support.no_namespaces import without
from tests.support.waiting import until

ENGINE = """
import pathlib, socket, sys
listener = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
port = listener.getsockname()[1]
for host in sys.argv[1:] or ("127.0.0.1", "::1"):
    socket.create_connection((host, port)).close()
pathlib.Path("port.new").write_text(str(port))
pathlib.Path("port.new").rename("port")
while True:
    listener.accept()
"""
DIALS = "import socket, sys; socket.create_connection(sys.argv[1:]); open('met', 'w')"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces and socket filters need root")


def listening(site, *own, refused_calls=(), **spec):
    runner = site.prepare(command=[sys.executable, "-c", ENGINE, *own], **{"engine": "sglang", **spec})
    if refused_calls:
        runner.command = without(*refused_calls) + runner.command
    runner.start()
    until((runner.folder / "port").exists, "the engine to reach its own port")
    return int((runner.folder / "port").read_text())


def reaches(host, port, source=None):
    """The kernel completes a handshake by itself, so a busy machine does not make an open port look closed."""
    try:
        socket.create_connection((host, port), 0.3, source and (source, 0)).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("engine", "refused"), [("sglang", []), ("vllm", []), ("vllm", ["unshare", "filter"])]
)
def test_on_one_node_only_the_engine_itself_reaches_its_ports(site, engine, refused):
    port = listening(site, engine=engine, refused_calls=refused)
    assert not reaches("127.0.0.1", port)
    assert not reaches("127.0.0.1", port, source="127.0.0.9")
    assert not reaches("::1", port)


def test_a_site_with_its_own_firewall_can_leave_them_open(site):
    assert reaches("127.0.0.1", listening(site, open_ports=True))


@needs_root
def test_the_sockets_of_a_rank_are_not_signed_since_that_would_slow_the_traffic_between_nodes(site):
    assert reaches("127.0.0.1", listening(site, rank=0))


def test_a_hook_whose_sockets_cannot_be_made_leaves_no_thread_behind():
    def without_signatures(family):
        raise OSError(errno.ENOPROTOOPT, "Protocol not available")

    before = set(threading.enumerate())
    with pytest.raises(OSError, match="Protocol not available"):
        hooked_thread(without_signatures)
    until(lambda: set(threading.enumerate()) <= before)


@needs_root
@pytest.mark.parametrize(("refused", "level"), [("unshare", "ok"), ("seccomp", "warning")])
def test_doctor_says_whether_they_can_be_closed(refused, level):
    ran = subprocess.run([*without(refused), *LLMGW, "doctor", "--json"], capture_output=True, check=False)
    (check,) = [each for each in json.loads(ran.stdout)["checks"] if each["name"] == "ports"]
    assert check["level"] == level


def test_without_seccomp_an_engine_on_one_node_gets_a_network_of_its_own(site):
    assert not reaches("127.0.0.1", listening(site, refused_calls=["seccomp"]))


@pytest.mark.parametrize(
    ("rank", "refused"), [(0, ["seccomp"]), (0, ["filter"]), (None, ["seccomp", "unshare"])]
)
def test_where_they_cannot_be_closed_the_engine_is_not_started(site, rank, refused):
    runner = site.prepare(command=["/bin/touch", "ran"], engine="vllm", rank=rank)
    runner.command = without(*refused) + runner.command
    status = runner.start().reaches("failed", failure="node")
    assert "cannot close the engine's TCP ports" in status.detail and "open_engine_ports" in status.detail
    assert not (runner.folder / "ran").exists()


@pytest.mark.real
@needs_root
def test_of_other_machines_only_the_replicas_own_nodes_get_in(site):
    with ExitStack() as stack:
        node, others = (stack.enter_context(closing(Network())) for _ in range(2))
        node.ip(f"link add eth0 type veth peer name eth0 netns {others.path}")
        for network, numbers in ((node, [1]), (others, [2, 3])):
            for number in numbers:
                network.ip(
                    f"addr add 10.9.0.{number}/24 dev eth0", f"addr add fd09::{number}/64 dev eth0 nodad"
                )
            network.ip("link set eth0 up")
        with node.inside():
            port = listening(site, "10.9.0.1", "fd09::1", rank=0, peers=["10.9.0.1", "10.9.0.2", "fd09::2"])
            alone = listening(site, "10.9.0.1", "fd09::1", replica="r3")
            sealed = listening(site, "10.9.0.1", "fd09::1", replica="r4", refused_calls=["unshare", "filter"])
            assert not reaches("10.9.0.1", alone) and not reaches("fd09::1", alone)
        with others.inside():
            until(lambda: reaches("10.9.0.1", port, "10.9.0.2") and reaches("fd09::1", port, "fd09::2"))
            assert not reaches("10.9.0.1", port, "10.9.0.3") and not reaches("fd09::1", port, "fd09::3")
            for closed in (alone, sealed):
                assert not reaches("10.9.0.1", closed, "10.9.0.2") and not reaches(
                    "fd09::1", closed, "fd09::2"
                )
            service = stack.enter_context(socket.create_server(("10.9.0.3", 80)))
        with node.inside():
            command = [sys.executable, "-c", DIALS, *map(str, service.getsockname())]
            caller = site.prepare("r2", command=command, engine="vllm").start()
        until((caller.folder / "met").exists, "an engine's own call to another machine")
