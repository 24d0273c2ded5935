"""Two servers on PostgreSQL, with real agents and engines. The one that everybody talks to is killed, or frozen."""

import io
import signal
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import httpx

from benchmarks.figures import report
from tests.support.cluster import PLAIN_HTTP, chat_model
from tests.support.places import cache_folder
from tests.support.postgres import Postgres
from tests.support.servers import Servers
from tests.support.temporal import Temporal
from tests.support.waiting import until

RUNS = 3
NODES = ("n1", "n2")
GOAL = 15


def reports_to(server, carrier):
    said = [[line for line in carrier.output(node).splitlines() if "reporting to" in line] for node in NODES]
    return all(lines and server.agent_api in lines[-1] for lines in said)


def serve(server):
    server.admin.post("/scale", {"model": "chat", "replicas": len(NODES)})
    until(lambda: len(server.replicas(state="serving")) == len(NODES), "the replicas", 400)
    assert {replica["shards"][0]["node"] for replica in server.replicas()} == set(NODES)


def fail_over(victim, survivor, carrier, number):
    """Seconds from the fault until each thing works again. The commands are given right after it."""
    until(lambda: reports_to(victim, carrier), "the nodes to use the victim")
    victim.processes["server"].send_signal(number)
    began, moment, took = time.monotonic(), time.time(), {}
    key = survivor.admin.post("/keys", {"name": f"after-{moment:.0f}"})["key"]
    took["the other server takes a command"] = time.monotonic() - began
    survivor.admin.post("/scale", {"model": "chat", "replicas": 0})

    def knows_the_key():
        headers = {"authorization": f"Bearer {key}"}
        return httpx.get(f"{carrier.url}/models", headers=headers, **PLAIN_HTTP).status_code == 200

    waiting = {
        "every node reports again": lambda: all(n["seen_at"] > moment for n in survivor.admin.get("/nodes")),
        "the gateway has a new key": knows_the_key,
        "a scale to 0 has stopped an engine on every node": lambda: not survivor.admin.get("/replicas"),
    }
    while waiting:
        assert time.monotonic() - began < 300, f"gave up waiting until {', '.join(waiting)}"
        for what in [what for what, done in waiting.items() if done()]:
            took[what] = time.monotonic() - began
            del waiting[what]
        time.sleep(0.1)
    return took


def main():
    with ExitStack() as stack:
        folder, cache = Path(stack.enter_context(tempfile.TemporaryDirectory())), cache_folder()
        postgres = stack.enter_context(Postgres(durable=True))
        temporal = stack.enter_context(Temporal(folder / "temporal", cache))
        servers = Servers(folder, cache, postgres.database(), temporal.settings)

        @stack.callback
        def close():
            with redirect_stdout(io.StringIO()), servers:
                pass

        carrier, _ = victim, survivor = servers.each
        carrier.start(NODES)
        carrier.apply(chat_model(replicas=len(NODES)))
        for fault, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            times = defaultdict(list)
            for _ in range(RUNS):
                # The victim has run alone, so it also holds every workflow: the worst case.
                serve(victim)
                survivor.start_server()
                until(lambda: set(servers.states().values()) == {"up"}, "both servers")
                # With their next report, the nodes learn of a server that is new.
                time.sleep(3)
                for what, took in fail_over(victim, survivor, carrier, number).items():
                    times[what].append(took)
                victim.kill("server")
                victim, survivor = survivor, victim
            for what, samples in times.items():
                report(f"{fault}: {what}", samples, "s")
            report(f"{fault}: the slowest of all", [max(map(max, times.values()))], "s", GOAL)
        lost = [
            event for event in victim.admin.get("/events", limit=1000) if event["what"].endswith(" is lost")
        ]
        report("nodes taken for lost", [len(lost)], "in all", 0)
