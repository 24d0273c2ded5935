"""The fault suite. docs/architecture.md describes it."""

import argparse
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.chaos import lasting, sabotage
from tests.chaos.invariants import ALL
from tests.chaos.operations import OPERATIONS
from tests.chaos.rounds import Round, Stuck, settle
from tests.chaos.schedule import GROUPS, Schedule
from tests.chaos.site import Site, keep_mounts_private
from tests.chaos.watch import Watch
from tests.support import host_root
from tests.support.places import cache_folder


def say(words):
    print(f"{time.strftime('%H:%M:%S')} {words}", flush=True)


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return number


def count(text):
    if (number := int(text)) < 0:
        raise argparse.ArgumentTypeError("must be 0 or more")
    return number


def parse():
    parser = argparse.ArgumentParser("make chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a random one")
    add("--faults", type=count, default=200, help="at least this many that heal (default: 200)")
    kinds = list(lasting.LASTING)
    add("--lasting", nargs="*", choices=kinds, default=kinds, help="the faults that do not (default: all)")
    add("--during", nargs="+", choices=GROUPS, default=list(GROUPS), help="the operations (default: all)")
    add("--together", type=positive, default=8, help="at most this many in one operation (default: 8)")
    add("--brief", action="store_true", help="end each fault within the first fifth of its range of times")
    add("--out", type=Path, help="a new or empty folder for the counts and logs (default: a temporary one)")
    options = parser.parse_args()
    if options.out and options.out.exists() and (options.out.is_file() or any(options.out.iterdir())):
        parser.error(f"{options.out} is not an empty folder; choose another")
    if reason := host_root.obstacle():
        parser.error(reason)
    return options


def play(watch, schedule, options):
    settle(watch)
    watch.start_load()
    node = None
    for number, name, dice in schedule.rounds():
        say(f"round {number}: {name}, after {schedule.total()} faults")
        each = Round(watch, OPERATIONS[name](watch), dice, 0.2 if options.brief else 1.0)
        watch.context = lambda n=number, o=name, log=each.log: (
            f"seed {options.seed}, round {n} ({o}), after {log}"
        )
        for kind in each.play(schedule.kinds(name, dice), options.together, node):
            schedule.done[kind, name] += 1
        node = each.node if name in ("lend", "auto-lend") else None
        watch.counts["operations"] += 1
        if name in ("reclaim", "auto-recall"):
            settle(watch)
    if options.lasting:
        lasting.play(watch, options.lasting, random.Random(f"{options.seed}/lasting"), options.seed)


def report(watch, schedule, seconds):
    counts = watch.counts
    lines = [
        f"Seed {schedule.seed}: {schedule.total()} faults in {seconds / 60:.1f} minutes.\n",
        schedule.table(),
        "\n| Counted | Number |\n|---|---|",
        *(f"| {what.capitalize()} | {number:,} |" for what, number in sorted(counts.items())),
        "\n| Invariant | Breaches |\n|---|---|",
        *(f"| {each[0].upper()}{each[1:]} | {sum(b[0] == each for b in watch.breaches)} |" for each in ALL),
    ]
    return "\n".join(lines) + "\n"


def main():
    options = parse()
    folder = (options.out or Path(tempfile.mkdtemp(prefix="llmgw-chaos-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keep_mounts_private()
    say(f"seed {options.seed}; logs go to {folder}")
    schedule = Schedule(options.seed, options.faults, options.during)
    with Site(folder, cache_folder()) as site:
        began = time.monotonic()
        watch = Watch(site, say)
        try:
            with watch, suppress(Stuck):
                play(watch, schedule, options)
        except Exception as error:
            error.add_note(watch.context())
            raise
        finally:
            (folder / "counts.md").write_text(counts := report(watch, schedule, time.monotonic() - began))
            print(f"\n{counts}", flush=True)
        failures = [f"{invariant}: {words}" for invariant, words in watch.breaches] + watch.errors
        failures = failures or sabotage.unnoticed(watch, say)
    if failures:
        sys.exit("\n".join([f"FAILED with seed {options.seed}; the logs are in {folder}", *failures]))
    say(f"passed; the counts are in {folder / 'counts.md'}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("interrupted; the cluster is gone")
