"""The CPU time of every action, page and GET route, at the usual size and at ten times that.

All runs in this process, on SQLite and with no Temporal. `run.py costs --only hold "GET /admin"` runs the cases
whose names begin so.
"""

import argparse
import asyncio
import os
import tempfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import NamedTuple

from benchmarks.costs import cases, pages
from benchmarks.costs.site import Site
from benchmarks.figures import report
from llmgw.control.attention import snapshot
from llmgw.util.tasks import freeze_imports

SIZES = (100, 1000)
LONGEST_WRITE = 0.1
GOALS = {"GET /api/v1/headroom": 2, "apply dry": 2, "GET /admin": 0.3, "GET /metrics": 0.3}
GOALS |= {f"GET {path}": 2 for path in pages.HEADROOMS}
NOISE = 0.03
"""Seconds. What costs less is not flagged for its growth."""


class Cost(NamedTuple):
    """CPU seconds."""

    total: float
    write: float
    """Of the longest write transaction."""


@contextmanager
def metered(site, costs):
    """Appends the block's `Cost`. As in a running server, the fleet's rows have been parsed before."""
    store, writes, writing = site.cluster.store, [0.0], site.cluster.store.writing

    @contextmanager
    def timed():
        began = time.thread_time()
        try:
            with writing() as db:
                yield db
        finally:
            writes.append(time.thread_time() - began)

    store.writing, began = timed, time.process_time()
    try:
        yield
    finally:
        del store.writing
    costs.append(Cost(time.process_time() - began, max(writes)))


async def measure(site, name):
    costs = []
    if name.startswith("GET "):
        work = await pages.prepared(site, name.removeprefix("GET "))
    else:
        site.reset()
        work = await cases.prepared(site, name)
    with metered(site, costs):
        await work
    return costs[0]


def flags(name, small, large):
    """Reading may grow with the site. A write may grow only with what it is asked to change."""
    found = []
    if large.total > max(15 * small.total, NOISE):
        found.append("GROWS FASTER THAN THE SITE")
    if large.write > max((15 if name.endswith(" all") else 4) * small.write, NOISE):
        found.append("ITS WRITE GROWS FASTER THAN ITS JOB")
    if large.write > LONGEST_WRITE:
        found.append("LONG WRITE")
    return found


async def compare(folder, receiver, only):
    # As in the server, the collector leaves the program alone but not its data.
    with freeze_imports():
        paths = pages.paths()
    sites = [Site(folder / str(size), size, receiver) for size in SIZES]
    if missing := cases.missing(sites[0]):
        raise SystemExit(f"benchmarks/costs/cases.py has no case for {', '.join(sorted(missing))}")
    names = [*(f"GET {path}" for path in paths), *cases.cases(sites[0]), *cases.PLANS]
    names = [name for name in names if not only or name.startswith(tuple(only))]
    if not names:
        raise SystemExit("no case has a name that begins so")
    found = {name: [] for name in names}
    # One site after the other, since parsed rows are kept for one store.
    for site in sites:
        await site.cluster.store.read(snapshot.read, site.cluster)
        for name in names:
            found[name].append(await measure(site, name))
    return found


class Receiver(BaseHTTPRequestHandler):
    """Takes the sample notification."""

    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


def main(*words):
    parser = argparse.ArgumentParser(prog="run.py costs", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    only = parser.parse_args(words).only
    with tempfile.TemporaryDirectory() as folder, HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        os.environ["LLMGW_CACHE"] = f"{folder}/cache"
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        found = asyncio.run(compare(Path(folder), f"json://127.0.0.1:{receiver.server_port}/", only))
        receiver.shutdown()
    print(f"  {f'ms of CPU, at {SIZES[0]:,} and {SIZES[1]:,} nodes':40} {'in all':>13} {'longest write':>15}")
    for name, (small, large) in found.items():
        times = "".join(
            f"{1000 * each:7.0f}" for each in (small.total, large.total, small.write, large.write)
        )
        print(f"  {name:42}{times}  {', '.join(flags(name, small, large))}".rstrip())
    longest = max(found, key=lambda name: found[name][1].write)
    report(f"the longest write, of {longest}", [found[longest][1].write], "s", LONGEST_WRITE)
    for name in sorted(GOALS.keys() & found.keys()):
        report(name, [found[name][1].total], "s", GOALS[name])
