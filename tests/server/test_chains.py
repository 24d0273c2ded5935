"""Who fetches from whom, in a simulation of links that all have one rate."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from llmgw.proto.peers import Progress, next_ask, set_id
from llmgw.server.agent_api.chains import Chains, Site

FILES = set_id(["0" * 64])
RATE, STEP = 10**8, 0.25
HOP = 0.05
"""The seconds that a piece takes from one node to the next."""


@dataclass
class Node:
    site: Site
    starts: float = 0.0
    dies: float = float("inf")
    up: float = RATE
    down: float = RATE
    position: float = 0.0
    source: str | None = None
    asks: float | None = None
    ended: float | None = None
    avoid: list = field(default_factory=list)


def site(rack=None, row=None, host="127.0.0.1", port=7444):
    return Site(rack, row, host, port)


class Room:
    def __init__(self, nodes, seconds, holders=()):
        """One node alone would take `seconds`."""
        self.nodes, self.size, self.chains = nodes, int(seconds * RATE), Chains()
        self.holders = {name: nodes[name].site for name in holders}
        for name in holders:
            nodes[name].position, nodes[name].ended = self.size, 0.0
        self.sent, self.now = Counter(), 0.0

    def ask(self, name):
        node = self.nodes[name]
        done = int(node.position)
        progress = Progress(files=FILES, size=self.size, position=done, received=done, avoid=node.avoid)
        peer = self.chains.answer(name, node.site, progress, self.holders, self.now)
        node.source, node.asks = peer and peer.node, self.now + next_ask(self.now - node.starts)

    def run(self, until=None):
        """Gives the time at which the last node had it all."""
        while until is None or self.now < until:
            left = {name: n for name, n in self.nodes.items() if n.ended is None and self.now < n.dies}
            if not left:
                break
            assert self.now < 20 * self.size / RATE, "they never end"
            self.step({name: node for name, node in left.items() if node.starts <= self.now})
            self.now += STEP
        return self.now

    def step(self, fetching):
        for name, node in fetching.items():
            if node.asks is None or node.asks <= self.now:
                self.ask(name)
            while node.source and self.nodes[node.source].dies <= self.now:
                node.avoid.append(node.source)
                self.ask(name)
        readers, moved = Counter(node.source for node in fetching.values()), set()

        def move(name):
            if name in moved or name not in fetching:
                return
            moved.add(name)
            node, giver = fetching[name], self.nodes.get(fetching[name].source)
            move(node.source)
            rate = min(node.down, (giver.up if giver else RATE) / readers[node.source])
            has = giver.position - HOP * RATE if giver and giver.ended is None else self.size
            got = max(min(rate * STEP, has - node.position), 0)
            node.position += got
            self.sent[node.source, name] += got

        for name in fetching:
            move(name)
        for name, node in fetching.items():
            if node.position >= self.size:
                node.ended, self.holders[name] = self.now, node.site
                self.ask(name)

    def copies(self, which=lambda source, reader: source is None):
        return sum(sent for link, sent in self.sent.items() if which(*link)) / self.size


def racks(count, each=8, spread=0.0, seed=0):
    draw = random.Random(seed)
    numbers = draw.sample(range(count), count)
    return {
        f"n{n}": Node(site(f"r{n // each}", f"row{n // each // 4}"), draw.uniform(0, spread)) for n in numbers
    }


@pytest.mark.parametrize(("count", "spread"), [(16, 0), (16, 2), (200, 0), (200, 2)])
def test_nodes_that_start_together_cost_the_server_about_one_copy_and_each_rack_too(count, spread):
    room = Room(nodes := racks(count, spread=spread), 100)
    assert room.run() < 160
    assert room.copies() < 1.2
    for kind, places in (("rack", count / 8), ("row", count / 32 + 1)):
        where = {name: getattr(node.site, kind) for name, node in nodes.items()}
        assert room.copies(lambda source, reader, at=where: at.get(source) != at[reader]) < 1.5 * places


def test_a_node_takes_from_its_rack_then_its_row_then_anywhere_and_last_from_the_server():
    places = {"far": ("r9", "b"), "row": ("r2", "a"), "rack": ("r1", "a"), "new": ("r1", "a")}
    nodes = {name: Node(site(*place)) for name, place in places.items()}
    room, order = Room(nodes, 100, holders=["far", "row", "rack"]), []
    for _ in range(4):
        room.ask("new")
        order.append(nodes["new"].source)
        nodes["new"].avoid.append(order[-1] or "nobody")
    assert order == ["rack", "row", "far", None]


@pytest.mark.parametrize("slow", ["up", "down"])
@pytest.mark.parametrize("place", [0, 1, 7])
@pytest.mark.parametrize("since", [0, 150])
def test_a_slow_peer_does_not_hold_up_those_behind_it(slow, place, since):
    room = Room(nodes := {f"n{n}": Node(site()) for n in range(12)}, 400)
    room.run(until=since)
    setattr(nodes[f"n{place}"], slow, RATE / 50)
    room.run(until=800)
    assert [name for name, node in nodes.items() if node.ended is None] in ([], [f"n{place}"])
    assert room.copies() < 2.1


def test_nodes_that_are_ahead_and_pass_on_little_do_not_take_half_the_link_from_the_rest():
    room = Room(nodes := {f"n{n}": Node(site()) for n in range(10)}, 400)
    for name, share in (("n0", 0.3), ("n1", 0.2), ("n2", 0.1)):
        nodes[name].position = share * room.size
    nodes["n1"].up = nodes["n2"].up = RATE / 50
    room.run(until=130)
    before = nodes["n9"].position
    room.run(until=150)
    assert nodes["n9"].position - before > 0.9 * 20 * RATE


@pytest.mark.parametrize("stuck", [["n0"], ["n3"], ["n2", "n7"]])
@pytest.mark.parametrize("since", [0, 50])
def test_nodes_whose_disks_hang_while_they_keep_asking_do_not_hold_up_the_rest(stuck, since):
    room = Room(nodes := {f"n{n}": Node(site()) for n in range(8)}, 100)
    room.run(until=since)
    for name in stuck:
        nodes[name].down = 0
    room.run(until=300)
    assert [name for name, node in nodes.items() if node.ended is None] == stuck


def test_a_holder_that_sends_nothing_is_left():
    room = Room({"stuck": Node(site(), up=0), "new": Node(site())}, 20, holders=["stuck"])
    assert room.run() < 35


def test_a_node_that_passes_nothing_on_goes_to_the_end_of_the_chain():
    room = Room({f"n{n}": Node(site(port=7444 if n % 5 else None)) for n in range(5)}, 100)
    assert room.run() < 120 and room.copies() < 1.2


def test_a_peer_on_the_servers_loopback_is_not_named_to_other_machines():
    nodes = {"head": Node(site()), "other": Node(site(host="192.0.2.7")), "local": Node(site())}
    room = Room(nodes, 100, holders=["head"])
    room.ask("other")
    room.ask("local")
    assert (nodes["other"].source, nodes["local"].source) == (None, "head")


def test_a_late_node_does_not_hold_up_those_that_are_far_on():
    nodes = {"a": Node(site("r1")), "b": Node(site("r2")), "late": Node(site("r1"), starts=60)}
    Room(nodes, 100).run()
    assert nodes["b"].ended < 110 and nodes["late"].ended < 170


@pytest.mark.parametrize("seed", range(12))
def test_deaths_resumed_files_and_a_restart_of_the_server_leave_nobody_waiting(seed):
    draw = random.Random(seed)
    room = Room(nodes := racks(24, 4, spread=20, seed=seed), 100)
    for node in draw.sample(list(nodes.values()), 4):
        node.dies = draw.uniform(0, 80)
    for node in draw.sample(list(nodes.values()), 3):
        node.position = draw.uniform(0, room.size)
    room.run(until=draw.uniform(5, 80))
    room.chains = Chains()
    assert room.run() < 220
    assert room.copies() < 2
