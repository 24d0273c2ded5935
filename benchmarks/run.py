"""Runs the benchmarks: all of them, or those named. docs/benchmarks.md has the method and the figures.

`run.py gateway --help` and `run.py costs --help` list the flags of the benchmarks that have some.
"""

import importlib
import itertools
import sys
from pathlib import Path

HERE = Path(__file__).parent


def main():
    sys.path.insert(0, str(HERE.parent))
    known = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    if (flags := sys.argv[1 + len(names) :]) and names not in (["gateway"], ["costs"]):
        sys.exit(f"usage: run.py [NAME...], from {', '.join(known)}; or run.py gateway|costs [FLAG...]")
    if unknown := set(names) - set(known):
        sys.exit(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(known)}")
    for name in names or known:
        print(f"\n{name}")
        importlib.import_module(f"benchmarks.bench_{name}").main(*flags)


if __name__ == "__main__":
    main()
