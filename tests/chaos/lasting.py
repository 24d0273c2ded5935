"""Faults that never heal by themselves. llmgw must cope while each lasts, and stop nothing unasked.

A job runs on a lent node throughout. The suite undoes a fault only to begin the next on a whole cluster.
"""

import hashlib
import time
from contextlib import contextmanager

from tests.chaos import census, faults, invariants
from tests.chaos.engine import BROKEN
from tests.chaos.invariants import HOLDS, OPERATIONS, UNASKED
from tests.chaos.operations import Lend
from tests.chaos.rounds import PATIENCE, Stuck, settle
from tests.chaos.site import SERVED, start_server
from tests.support.clocks import DAY, WrongClock


def wait_for(watch, lacking):
    """`lacking` says what has yet to happen, or nothing once it has."""
    give_up = time.monotonic() + PATIENCE
    while words := lacking():
        assert not watch.errors, watch.errors[0]
        if time.monotonic() > give_up:
            watch.check(OPERATIONS, [f"after {PATIENCE:g} s with the fault, {words}"])
            raise Stuck
        time.sleep(0.5)


def _drain(watch, node, **times):
    watch.site.command(f"/nodes/{node}/drain", times)


def _wait_until_drained(watch, node):
    def lacking():
        view = watch.site.command(f"/operations/drain/{node}")
        return None if view["state"] == "done" else f"drain/{node} is {view['state']}: {view['step']}"

    wait_for(watch, lacking)
    watch.check(HOLDS, invariants.left_behind(watch.count_hosts(), [node]))


def _wait_for_failures(watch, node, count):
    """Until so many more replacements have failed, and the drain and the status both say why it waits."""
    ask = watch.site.command

    def failed():
        return {replica["id"] for replica in ask("/replicas") if replica["state"] == "failed"}

    earlier, seen = failed(), set()

    def lacking():
        seen.update(failed() - earlier)
        view = ask(f"/operations/drain/{node}")
        if view["state"] != "running":
            watch.check(UNASKED, [f"drain/{node} is {view['state']}, though no replacement can start"])
            raise Stuck
        if len(seen) < count:
            return f"only {len(seen)} replacements have been tried"
        if "its replacement has failed" not in view["step"]:
            return f"drain/{node} does not say why it waits: {view['step']}"
        if not any("holds up a drain" in problem["what"] for problem in ask("/status")):
            return "the status does not list the drain"
        return None

    wait_for(watch, lacking)


@contextmanager
def _broken_engines(site):
    for host in site.hosts.values():
        host.write(BROKEN, "")
    try:
        yield
    finally:
        for host in site.hosts.values():
            host.run(f"rm {BROKEN}")


def replacement_cannot_start(watch, node):
    """The grace is over at once, and the drain must wait all the same."""
    with _broken_engines(watch.site):
        _drain(watch, node, grace="0s")
        _wait_for_failures(watch, node, 2)
    _wait_until_drained(watch, node)


def disk_stays_full(watch, node):
    """The node must stop its engines, and confirm that, without a free byte."""
    with faults.full(watch.site.hosts[node]):
        _drain(watch, node)
        _wait_until_drained(watch, node)


def files_are_damaged(watch, node):
    """One byte of the weights changes in every node's cache. No new engine may get that file."""
    site = watch.site
    digest = hashlib.sha256((site.folder / "model.gguf").read_bytes()).hexdigest()
    copies = f"find /{census.DATA} -type f -name {digest} -path '*/blobs/*'"
    change = "printf '\\x5a' | dd of=$file bs=1 seek=$(($(stat -c %s $file) - 1)) conv=notrunc status=none"
    for host in site.hosts.values():
        host.run(f"for file in $({copies}); do {change}; done")

    def is_sound(name):
        sums = site.hosts[name].run(f"{copies} -exec sha256sum {{}} +").stdout.splitlines()
        return bool(sums) and all(line.startswith(digest) for line in sums)

    assert not is_sound(node), "the fault missed the weights"
    before = {engine for each in watch.count_hosts() for engine in each.of("engine")}
    _drain(watch, node)
    _wait_until_drained(watch, node)
    for each in watch.count_hosts():
        if set(each.of("engine")) - before and not is_sound(each.node):
            watch.check(invariants.REQUESTS, [f"a new engine on {each.node} serves damaged weights"])


def clock_is_wrong(watch, node):
    """Both servers jump 20 days, far past the deadline of a drain that is waiting."""
    site = watch.site
    clock = WrongClock(site.folder / "clock")
    for server in site.servers:
        server.kill("server")
        start_server(server, clock)

    def server_is_ahead(ahead):
        def lacking():
            site.command(f"/nodes/{node}/labels", {"set": {"clock": "set"}})
            newest = max(each["seen_at"] for each in site.command("/nodes"))
            return None if abs(newest - time.time() - ahead) < DAY else "no node is heard under the new clock"

        return lacking

    with _broken_engines(site):
        _drain(watch, node, grace="1h", deadline="2h")
        clock.set(20 * DAY)
        wait_for(watch, server_is_ahead(20 * DAY))
        _wait_for_failures(watch, node, 1)
    _wait_until_drained(watch, node)
    clock.set(0)
    wait_for(watch, server_is_ahead(0))


LASTING = {
    "replacement": replacement_cannot_start,
    "disk": disk_stays_full,
    "files": files_are_damaged,
    "clock": clock_is_wrong,
}


def play(watch, kinds, dice, seed):
    watch.harmed = frozenset()
    lent = dice.choice(sorted(watch.site.hosts))
    watch.context = lambda: f"seed {seed}, lending {lent} before the lasting faults"
    (lend := Lend(watch)).begin(lent)
    settle(watch, lend)
    whole = sum(SERVED.values())
    for kind in kinds:
        wait_for(watch, lambda: None if len(watch.healthy) == whole else "not every replica is healthy")
        node = dice.choice([each.node for each in watch.protect() if each.replicas])
        watch.context = lambda kind=kind, node=node: f"seed {seed}, lasting fault `{kind}`, draining {node}"
        watch.say(f"lasting fault: {LASTING[kind].__name__.replace('_', ' ')}, while {node} drains")
        LASTING[kind](watch, node)
        watch.site.command(f"/nodes/{node}/uncordon", {})
        settle(watch)
        watch.withdraw_promises()
        watch.counts[f"lasting fault: {kind}"] += 1
