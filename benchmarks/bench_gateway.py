"""What the gateway costs beside other proxies, how many streams it holds, and what prefix routing saves."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.gateway import relaying
from benchmarks.gateway.chats import chats
from benchmarks.gateway.rivals import RIVALS
from benchmarks.gateway.upstream import allow_many_files

ON_THE_MOCK = {"compare": relaying.compare, "streams": relaying.streams}
PARTS = [*ON_THE_MOCK, "chats"]
PROXIES = ["llmgw", *RIVALS]


def _parse(flags):
    parser = argparse.ArgumentParser("benchmarks/run.py gateway", description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, help="only these parts")
    parser.add_argument(
        "--only", nargs="+", choices=PROXIES, help="compare only these; implies --part compare"
    )
    parser.add_argument("--quick", action="store_true", help="one round, a tenth of the streams, short chats")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), metavar="N", help="5 by default")
    parser.add_argument("--profile", type=Path, metavar="DIR", help="also profile the gateway and the runner")
    options = parser.parse_args(flags)
    options.part = options.part or (["compare"] if options.only else PARTS)
    options.only = list(dict.fromkeys(options.only or PROXIES))
    options.rounds = options.rounds or (1 if options.quick else 5)
    return options


def main(*flags):
    options = _parse(flags)
    allow_many_files()
    with tempfile.TemporaryDirectory() as scratch:
        if parts := [part for name, part in ON_THE_MOCK.items() if name in options.part]:
            with relaying.site(Path(scratch)) as (cluster, ports):
                for part in parts:
                    part(cluster, ports, Path(scratch), options)
        if "chats" in options.part:
            chats(Path(scratch), options)
