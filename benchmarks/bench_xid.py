"""From a hardware Xid in the kernel's log to the last new request on that GPU, where another replica serves."""

import io
import itertools
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

from benchmarks.figures import report
from tests.support.cluster import Cluster
from tests.support.nvidia import xid
from tests.support.places import cache_folder
from tests.support.sick_gpus import SickRoom

RUNS = 5
GOAL = 5
CLIENTS = 4
WATCHED = 10
"""Seconds after the Xid. A request that went astray later than the goal must still be seen."""


def last_request(room, replica, card):
    """Seconds from the Xid until the replica last answered, which is later than it was last chosen."""
    answers, numbers, ends = [], itertools.count(), [float("inf")]

    def client():
        while time.monotonic() < ends[0]:
            answers.append((room.answerer(f"{next(numbers)} and"), time.monotonic()))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        time.sleep(2)
        began = time.monotonic()
        room.log.write(xid(card, 119))
        ends[0] = began + WATCHED
    for each in clients:
        each.result()
    own = [at - began for who, at in answers if who == replica]
    assert own and min(own) < 0, "the replica took no request before the Xid"
    return max(0, *own)


def main():
    with tempfile.TemporaryDirectory() as folder:
        cluster, times = Cluster(folder, cache_folder()), []
        try:
            room = SickRoom(cluster)
            for _ in range(RUNS):
                index, replica = min(room.settled().items())
                times.append(last_request(room, replica, room.cards[index]))
                room.settled(but=index)
                cluster.run("ctl", "accept-gpus", "n1")
        finally:
            with redirect_stdout(io.StringIO()):
                cluster.close()
    report("from an Xid to the last answer from that GPU", times, "s", GOAL)
