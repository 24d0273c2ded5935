"""Checks llmgw's node code against real GPUs: `make test-gpu-node`, or `python -m tests.gpu.node`.

It needs no network and none of llmgw's dependencies, only a Python that has torch. It changes nothing on the machine,
and takes 2 GiB of one GPU for a moment. With CUDA_VISIBLE_DEVICES set, it uses only those GPUs.
"""

import argparse
import sys
import tempfile
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu.node", description=__doc__)
    parser.add_argument("--nvidia-smi", type=Path, metavar="PATH", help="if it is not on the PATH")
    parser.add_argument(
        "--patience", type=float, default=30, metavar="SECONDS", help="for memory to be freed (default: 30)"
    )
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            "llmgw needs Python 3.11 or later; name one that has torch with `make test-gpu-node PYTHON=PATH`"
        )
    # Only now, because an older Python could fail on these with a less helpful error.
    from tests.gpu import node_checks
    from tests.gpu.node_machine import Failed, Machine

    passed = failed = 0
    with tempfile.TemporaryDirectory(prefix="llmgw-gpu-node-") as folder:
        machine = Machine(options.nvidia_smi, Path(folder), options.patience)
        for name, check in node_checks.CHECKS.items():
            try:
                print(f"ok      {name}: {check(machine)}", flush=True)
                passed += 1
            except Failed as error:
                print(f"FAILED  {name}: {error}", flush=True)
                failed += 1
                if not machine.gpus:
                    break
    print(f"{passed} passed, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
