"""The faults. Each is a context manager: entering does the harm, and leaving undoes what llmgw cannot."""

import itertools
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass

from tests.chaos import census
from tests.chaos.site import DISK, GATEWAY_GROUP, start_server

PROCESSES = ("server", "Temporal", "PostgreSQL", "agent", "runner", "engine")
BLIND = "lose sight of nodes"
KINDS = (
    *(f"{verb} {process}" for verb in ("kill", "freeze") for process in PROCESSES),
    *("cut a node off", "reboot a node", "fill a disk", BLIND),
)
_tables = itertools.count()


class Missed(Exception):
    """The process had ended by itself."""


@dataclass
class Target:
    name: str
    """No two faults have one target at a time."""
    harm: Callable[[], AbstractContextManager]
    nodes: tuple[str, ...] = ()
    stops: tuple[str, ...] = ()
    """The replicas that cannot answer because of it."""
    whole_node: bool = False
    """Nor can any that comes to its node later."""


def lasts(kind, share):
    """Seconds, for a `share` from 0 to 1. The range spans the timeouts that the fault can set off."""
    if kind in ("kill agent", "kill runner", "kill engine"):
        return 0.0
    least, most = (0.5, 6) if kind.startswith(("kill", "reboot")) else (8, 18) if kind == BLIND else (2, 15)
    return least + share * (most - least)


@contextmanager
def _killed(kill, start):
    kill()
    yield
    start()


@contextmanager
def _frozen(send):
    if send(signal.SIGSTOP) is False:
        raise Missed
    try:
        yield
    finally:
        send(signal.SIGCONT)


def _kill_on(host, process):
    if not census.send(host, process, signal.SIGKILL):
        raise Missed


@contextmanager
def dropping(site, family, **rules):
    """`rules` has an nftables match for each hook. The table is in the lab's switch, and nowhere else."""
    table = f"{family} fault{next(_tables)}"

    def nft(script):
        with site.lab.inside():
            subprocess.run(["nft", "-f", "-"], input=script, text=True, check=True)

    chains = (
        f"chain {h} {{ type filter hook {h} priority 0; {match} drop; }}\n" for h, match in rules.items()
    )
    nft(f"table {table} {{\n{''.join(chains)}}}\n")
    try:
        yield
    finally:
        nft(f"delete table {table}\n")


def cut_off(site, host):
    return dropping(site, "bridge", prerouting=f'iifname "{host.port}"', postrouting=f'oifname "{host.port}"')


def _out_of_sight(site, nodes):
    """From the servers, in both directions. The gateway still reaches them, and they reach each other."""
    addresses = ", ".join(site.hosts[node].address for node in nodes)
    ports = ", ".join(server.agent_api.rpartition(":")[2] for server in site.servers)
    return dropping(
        site,
        "inet",
        input=f"ip saddr {{ {addresses} }} tcp dport {{ {ports} }}",
        output=f"ip daddr {{ {addresses} }} meta skgid != {GATEWAY_GROUP}",
    )


@contextmanager
def full(host):
    """The disk is shrunk first, so that filling it takes no memory. What is freed on it is filled again."""
    ballast, freed = host.disk / "ballast", threading.Event()

    def resize(option):
        subprocess.run(["mount", "-o", f"remount,{option}", host.disk], check=True)

    def fill():
        with suppress(OSError), ballast.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(2**20))

    def keep_full():
        while not freed.wait(0.1):
            fill()

    resize(f"size={shutil.disk_usage(host.disk).used + 32 * 2**20}")
    fill()
    (filler := threading.Thread(target=keep_full)).start()
    try:
        yield
    finally:
        freed.set()
        filler.join()
        resize(DISK)
        ballast.unlink()


def _of_control_plane(site, verb, what):
    if what == "server":
        parts = {
            f"server {n}": (
                lambda each=each: each.kill("server"),
                lambda each=each: start_server(each),
                lambda number, each=each: each.processes["server"].send_signal(number),
            )
            for n, each in enumerate(site.servers)
        }
    else:
        part = site.temporal if what == "Temporal" else site.postgres
        parts = {what: (part.kill, part.start, part.signal)}
    for name, (kill, start, send) in parts.items():
        yield Target(name, lambda k=kill, s=start, f=send: _killed(k, s) if verb == "kill" else _frozen(f))


def _of_process(host, process, verb):
    def harm():
        if verb == "kill":
            return _killed(lambda: _kill_on(host, process), lambda: None)
        return _frozen(lambda number: census.send(host, process, number))

    name = f"the {process.kind} {f'of {process.replica} ' if process.replica else ''}on {host.name}"
    return Target(name, harm, (host.name,), (process.replica,) if process.replica else ())


def _of_node(site, kind, seen):
    host, name, there = site.hosts[seen.node], (seen.node,), tuple(sorted(seen.replicas))
    if kind == "fill a disk":
        return [Target(f"the disk of {host.name}", lambda: full(host), name)]
    if kind == "cut a node off":
        return [Target(f"the cable of {host.name}", lambda: cut_off(site, host), name, there, True)]

    def power():
        return _killed(lambda: host.halt(orderly=False), lambda: host.start(wait_for_ssh=False))

    return [Target(f"the power of {host.name}", power, name, there, True)]


def targets(site, kind, censuses):
    verb, _, what = kind.partition(" ")
    if kind == BLIND:
        groups = [group for size in (2, 3, 4) for group in itertools.combinations(site.hosts, size)]
        return [Target("the servers' network", lambda g=g: _out_of_sight(site, g), g) for g in groups]
    if what in PROCESSES[:3]:
        return list(_of_control_plane(site, verb, what))
    if what in PROCESSES:
        return [
            _of_process(site.hosts[c.node], p, verb) for c in censuses for p in c.of(what) if not p.frozen
        ]
    return [target for seen in censuses for target in _of_node(site, kind, seen)]
