"""What relaying costs: beside other proxies, over mutual TLS, and with thousands of streams open."""

import shutil
import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import uvloop

from benchmarks.bench_up import quiet_cluster
from benchmarks.figures import report
from benchmarks.gateway import load, upstream
from benchmarks.gateway.load import Target
from benchmarks.gateway.rivals import answers, rival, running
from benchmarks.gateway.tools import family, megabytes, peak_megabytes, profiled
from llmgw.engines.registry import DIALECTS
from llmgw.gateway.feed import TABLE_FILE
from llmgw.proto.routes import EndpointBackend, KeyEntry, ReplicaBackend, Route, RouteTable
from llmgw.proto.runner import ENGINE_SOCKET, SPEC_FILE, STATUS_FILE, RunnerSpec
from llmgw.runner.status import read_status
from llmgw.security import tokens
from tests.support.cluster import free_port
from tests.support.places import cache_folder
from tests.support.waiting import until

CONNECTIONS, REQUESTS_EACH = 32, 300
STREAMS, TOKENS = 64, 200
OPEN_STREAMS = 5000
LIMITS = {"rpm": 10**7, "tpm": 10**9, "concurrent": 10_000}
"""Checked for every request, and never reached."""
OVER_MTLS = "llmgw over mTLS"
MOCK = [sys.executable, "-P", upstream.__file__]


@contextmanager
def site(folder):
    """A server, and the mock on two ports, so that every proxy has a choice to make."""
    ports = [free_port(), free_port()]
    with (
        running([*MOCK, *ports], folder / "mock.log") as mock,
        quiet_cluster(folder / "server", cache_folder()) as cluster,
    ):
        cluster.start_server()
        until(lambda: mock.alive() and answers(ports[1]), "the mock")
        yield cluster, ports


def _gateway(cluster, name, key, model="mock", api=load.CHAT, **others):
    processes = {name: family(cluster.processes["gateway"].pid), **others}
    return Target(name, httpx.URL(cluster.url).port, key, processes, model, api)


def _rounds(targets, options):
    """Microseconds by process, a figure a round. The order turns, so that none always follows the same one."""
    requests, chunks, together = defaultdict(list), defaultdict(list), defaultdict(list)
    for target in targets:
        uvloop.run(load.per_request(target, CONNECTIONS, 30))
        uvloop.run(load.per_chunk(target, STREAMS, 20))
    for number in range(options.rounds):
        first = number % len(targets)
        for target in targets[first:] + targets[:first]:
            for name, cost in uvloop.run(load.per_request(target, CONNECTIONS, REQUESTS_EACH)).items():
                requests[name].append(cost)
            costs, to_a_read = uvloop.run(load.per_chunk(target, STREAMS, TOKENS))
            for name, cost in costs.items():
                chunks[name].append(cost)
                together[name].append(to_a_read)
    for name in requests:
        report(f"{name}, CPU a request", requests[name], "µs")
        report(f"{name}, CPU a chunk", chunks[name], "µs")
        if (mean := statistics.median(together[name])) > 1.05:
            print(f"    too low: {mean:.2f} chunks came in each read. Is the machine busy?")
    return requests, chunks


def _profile(target, options):
    for name, processes in target.processes.items() if options.profile else ():
        stem = "-".join(name.replace(",", "").split())
        with profiled(processes[0].pid, options.profile / f"{stem}-requests.txt"):
            uvloop.run(load.per_request(target, CONNECTIONS, 4 * REQUESTS_EACH))
        with profiled(processes[0].pid, options.profile / f"{stem}-chunks.txt"):
            uvloop.run(load.per_chunk(target, STREAMS, 4 * TOKENS))


def compare(cluster, ports, folder, options):
    with ExitStack() as stack:
        targets = [
            stack.enter_context(rival(name, folder, ports)) for name in options.only if name != "llmgw"
        ]
        if "llmgw" in options.only:
            cluster.apply({"name": "mock", "endpoints": [f"http://127.0.0.1:{port}/v1" for port in ports]})
            key = cluster.admin.post("/keys", {"name": "benchmark", **LIMITS})["key"]
            cluster.start_gateway()
            stack.callback(cluster.kill, "gateway")
            targets.insert(0, _gateway(cluster, "llmgw", key))
            targets += stack.enter_context(_through_a_runner(cluster, ports, folder / "hop"))
        requests, chunks = _rounds(targets, options)
        for target in targets:
            for name, processes in target.processes.items():
                report(f"{name}, resident memory", [megabytes(processes)], "MB")
        if {"llmgw", "vllm-router"} <= set(options.only):
            for name in ("llmgw", OVER_MTLS):
                for what, costs in (("request", requests), ("chunk", chunks)):
                    ratios = [ours / its for ours, its in zip(costs[name], costs["vllm-router"], strict=True)]
                    report(f"{name} against vllm-router, CPU a {what}", ratios, "times")
        if "llmgw" in options.only:
            for target in targets:
                if target.name.startswith("llmgw"):
                    _profile(target, options)
            _check_counted(cluster, targets[0].served)


def _check_counted(cluster, served):
    def counted():
        rows = cluster.ctl("usage")
        return {name: sum(row[name] for row in rows) for name in served}

    with suppress(AssertionError):
        until(lambda: counted() == served, timeout=15)
    assert counted() == served, f"usage shows {counted()}, but clients got {served}"
    metrics = httpx.get(f"{cluster.admin_url}/metrics", trust_env=False).text
    assert 'model="mock"' in metrics, "the metrics do not show the model"
    print(f"  every answer was right, and usage shows all {served['requests']:,} requests and their tokens")


@contextmanager
def _through_a_runner(cluster, ports, folder):
    """Targets on one gateway: the mock as a real runner's engine, and directly through each translation.

    No server would run the mock as a replica, so this gateway serves from a saved table, and keeps its usage on disk.
    """
    folder.mkdir()
    cluster.issue(node := folder.name)
    (home := folder / "runner").mkdir()
    pki = cluster.node_dir(node) / "pki"
    spec = RunnerSpec(replica="mock-1", command=[*MOCK, ENGINE_SOCKET], host="127.0.0.1", pki=pki)
    (home / SPEC_FILE).write_text(spec.model_dump_json())
    with (
        running([sys.executable, "-P", "-m", "llmgw.runner", home], folder / "runner.log") as runner,
        quiet_cluster(folder / "gateway", cache_folder()) as alone,
    ):
        until(lambda: runner.alive() and getattr(read_status(home / STATUS_FILE), "state", "") == "ready")
        replica = ReplicaBackend(
            id="mock-1", engine="vllm", node=node, host="127.0.0.1", port=read_status(home / STATUS_FILE).port
        )
        direct = EndpointBackend(id="direct", url=f"http://127.0.0.1:{ports[0]}/v1")
        routes = [
            Route(model="mock", created=0, replicas=[replica]),
            Route(model="plain", created=0, endpoints=[direct], apis=["chat"]),
        ]
        table = RouteTable(
            dialects=DIALECTS,
            routes=routes,
            keys=[KeyEntry(name="benchmark", sha256=tokens.digest(key := "sk-hop"), **LIMITS)],
        )
        shutil.copytree(cluster.folder / "gateway/pki", alone.folder / "gateway/pki")
        (alone.folder / "gateway" / TABLE_FILE).write_text(table.model_dump_json())
        alone.start_gateway()
        yield (
            _gateway(alone, OVER_MTLS, key, runner=[psutil.Process(runner.pid)]),
            _gateway(alone, "llmgw translating Responses", key, "plain", load.RESPONSES),
            _gateway(alone, "llmgw translating Messages", key, "plain", load.MESSAGES),
        )


def streams(cluster, ports, folder, options):
    count = OPEN_STREAMS // 10 if options.quick else OPEN_STREAMS
    with _through_a_runner(cluster, ports, folder / "streams") as (secure, *_):
        errors = uvloop.run(load.hold_open(secure, count, 2 if options.quick else 10))
        what = f"{count:,} open streams over mTLS"
        report(f"{what}, errors", [len(errors)], "streams", 0)
        for error in sorted(set(errors))[:3]:
            print(f"    {error}")
        goal = None if options.quick else 500
        report(
            f"{what}, the gateway's peak memory", [peak_megabytes(secure.processes[secure.name])], "MB", goal
        )
        report(f"{what}, the runner's peak memory", [peak_megabytes(secure.processes["runner"])], "MB")
