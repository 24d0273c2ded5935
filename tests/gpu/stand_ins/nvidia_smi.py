"""A stand-in nvidia-smi that shows what the stand-in torch holds: `nvidia_smi.py FOLDER ARGUMENTS...`."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.nvidia import DRIVER, FakeGpu, report


def holders(uuid):
    """MiB by pid."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for link in (process / "fd").iterdir():
                if held := re.match(rf"/memfd:{uuid}=(\d+)", str(link.readlink())):
                    found[int(process.name)] = int(held[1])
    return found


def card(folder, machine, number):
    gpu = FakeGpu(machine["uuids"][number], number)
    held = {} if machine["fault"] == "shows no use" else holders(gpu.uuid)
    if machine["fault"] == "leaks":
        for pid, size in held.items():
            (folder / f"leaked-{number}-{pid}").write_text(str(size))
        leaked = sum(int(file.read_text()) for file in folder.glob(f"leaked-{number}-*"))
        gpu.unlisted_memory = leaked - sum(held.values())
    if machine["pids"] == "none":
        gpu.unlisted_memory += sum(held.values())
    else:
        gpu.processes = {
            pid + 2**22 if machine["pids"] == "foreign" else pid: size for pid, size in held.items()
        }
    return gpu


def main(folder, question, *_):
    machine = json.loads(Path(folder, "machine.json").read_text())
    cards = [card(Path(folder), machine, number) for number in range(len(machine["uuids"]))]
    if question == "-q":
        print(report(cards))
        return
    for index, gpu in enumerate(cards):
        memory = 1 if machine["fault"] == "another size" else gpu.memory
        values = {"index": index, "uuid": gpu.uuid, "name": gpu.name, "memory.total": memory}
        values |= {"driver_version": DRIVER, "compute_cap": gpu.capability}
        print(", ".join(str(values[name]) for name in question.partition("=")[2].split(",")))


main(*sys.argv[1:])
