"""Breaks each invariant on the real cluster, behind llmgw's back. A checker that misses that proves nothing."""

import signal
from contextlib import suppress

from llmgw.runner.leftovers import MARK
from tests.chaos import census, invariants, load
from tests.chaos.operations import Drain
from tests.chaos.rounds import Round, Stuck, settle
from tests.chaos.site import ENGINE
from tests.chaos.watch import LABELLED, Watch
from tests.support.waiting import until


def unnoticed(watch_so_far, say):
    """Leaves the cluster broken, so it comes last."""
    site, engine = watch_so_far.site, watch_so_far.healthy[0]
    watch = Watch(site, lambda _: None)
    host = next(site.hosts[each.node] for each in watch.count_hosts() if engine in each.processes)

    # With Temporal gone for good, the drain cannot end.
    site.temporal.kill()
    (drain := Drain(watch)).begin(host.name)

    watch.label("lost", site.command)
    site.command(f"/nodes/{LABELLED}/labels", {"remove": ["lost"]})
    watch.look(site.command)

    site.key = "never-issued"
    watch.judge(load.stream(site, engine.model, True))

    env = f"-E {MARK}=/tmp/intruder-1 -E CUDA_VISIBLE_DEVICES={engine.gpus[0]}"
    host.run(f"systemd-run {env} {ENGINE} --host /tmp/intruder.sock; systemd-run sh -c 'exec {census.JOB}'")

    def both_run():
        now = next(each for each in watch.count_hosts() if each.node == host.name)
        return now.of("job") and any(each.replica == "intruder-1" for each in now.of("engine"))

    until(both_run, "the intruding engine and job")

    watch.protected = [engine]
    census.send(host, engine, signal.SIGKILL)
    until(lambda: engine not in census.take(host).processes, "the engine's end")
    Round(watch, drain, None).check_sight([engine])

    def says_why():
        return "waiting for Temporal" in site.command(f"/operations/{drain.id}")["step"]

    until(says_why, "the drain to say what it waits for")
    with suppress(Stuck):
        settle(watch, drain, patience=0)

    first = dict(reversed(watch.breaches))
    for invariant, words in first.items():
        say(f"sabotage is noticed by '{invariant}': {words}")
    return [f"sabotage went unnoticed by '{each}'" for each in invariants.ALL if each not in first]
