"""The checks of `python -m tests.gpu.node`. Each returns what it saw, or raises `Failed`."""

import csv
import os
import time
from contextlib import contextmanager

from llmgw.engines import proof
from llmgw.host import gpu_memory
from llmgw.host.probe import NoAnswer, Probe
from llmgw.runner import devices
from llmgw.util.readable import format_size
from tests.gpu.node_machine import SECONDS, Failed

MIB = 2**20
HELD = 2 * gpu_memory.SLACK
"""Enough that llmgw cannot take it for the driver's own."""
MOST_OF_IT = HELD * 3 // 4
"""An earlier check's CUDA context may be freed while this is taken."""

LIST = """
import torch
found = {}
for number in range(torch.cuda.device_count()):
    gpu = torch.cuda.get_device_properties(number)
    uuid = "GPU-" + str(gpu.uuid).removeprefix("GPU-")
    found[uuid] = {"capability": f"{gpu.major}.{gpu.minor}", "memory": gpu.total_memory}
print(json.dumps(found))
"""
USE_AS_USER = """
import os, pathlib, torch
try:
    torch.ones(1, dtype=torch.uint8, device="cuda")
except Exception as error:
    closed = [str(path) for path in pathlib.Path("/dev").glob("nvidia*") if not os.access(path, os.R_OK | os.W_OK)]
    sys.exit(f"uid {os.getuid()} cannot use the GPU ({str(error).splitlines()[0]}); closed to it: {closed}")
print(json.dumps(os.getuid()))
"""
HOLD = f"""
import torch
held = torch.ones({HELD}, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
print(json.dumps(None))
sys.stdin.read()
"""


def expect(condition, otherwise):
    if not condition:
        raise Failed(otherwise)


def gpus_are_found(machine):
    reading = machine.read()
    expect(reading.cards, "this needs an NVIDIA GPU, and the machine has no nvidia-smi")
    usable = [card.gpu for card in reading.cards if not card.gpu.unusable]
    expect(usable, f"this needs a GPU that llmgw can use, but {reading.cards[0].gpu.unusable}")
    allotted = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    seen = machine.ask(LIST, allotted)
    machine.gpus = [gpu for gpu in usable if gpu.uuid in seen]
    expect(machine.gpus, f"nvidia-smi lists {usable[0].uuid}, and torch sees {list(seen) or 'no GPU'}")
    return f"{len(machine.gpus)} x {machine.gpus[0].name}, driver {reading.driver}"


def inventory_agrees_with_nvidia_smi(machine):
    """llmgw reads the XML report, so this asks for the same facts as CSV."""
    query = ["--query-gpu=index,uuid,name,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        answer = Probe().run([machine.nvidia_smi or "nvidia-smi", *query], SECONDS)
    except NoAnswer as error:
        raise Failed(f"nvidia-smi {error}") from None
    expect(not answer.status, f"nvidia-smi {answer.complaint}")
    theirs = list(csv.reader(answer.out.strip().splitlines(), skipinitialspace=True))
    reading = machine.read()
    ours = [
        [
            str(gpu.index),
            gpu.uuid,
            gpu.name,
            str(gpu.memory // MIB) if gpu.memory else "[N/A]",
            reading.driver,
        ]
        for gpu in (card.gpu for card in reading.cards)
    ]
    expect(ours == theirs, f"llmgw reads {ours}, and nvidia-smi's query gives {theirs}")
    return "index, UUID, name, memory and driver agree"


def inventory_agrees_with_torch(machine):
    seen = machine.ask(LIST, devices.by_uuid(gpu.uuid for gpu in machine.gpus))
    for gpu in machine.gpus:
        expect(gpu.uuid in seen, f"torch does not see {gpu.uuid}")
        capability, memory = seen[gpu.uuid]["capability"], seen[gpu.uuid]["memory"]
        expect(
            gpu.compute_capability == capability,
            f"GPU {gpu.index} has compute capability {gpu.compute_capability}, and torch says {capability}",
        )
        # CUDA leaves out what the driver reserves.
        expect(
            gpu.unified_memory or 0.9 * (gpu.memory or 0) <= memory <= (gpu.memory or 0) + MIB,
            f"GPU {gpu.index} has {format_size(gpu.memory or 0)}, and torch says {format_size(memory)}",
        )
    return "UUID, compute capability and memory agree"


def engine_user_has_access(machine):
    for gpu in machine.gpus:
        uid = machine.ask(USE_AS_USER, devices.by_uuid([gpu.uuid]), confined=True)
        expect(uid != 0, "the engine ran as root")
    if os.geteuid():
        return f"uid {uid} can use each GPU; switching users was not tried, since that needs root"
    return f"confined as uid {uid}, it can use each GPU"


def assignment_by_uuid(machine):
    for wanted in [[], *([gpu.uuid] for gpu in machine.gpus)]:
        seen = list(machine.ask(LIST, devices.by_uuid(wanted)))
        expect(seen == wanted, f"an engine that was given {wanted} sees {seen}")
    return "an engine sees the GPU that it is given, and none when it is given none"


def assignment_by_index(machine):
    cards = [machine.card(gpu.uuid) for gpu in reversed(machine.gpus)]
    wanted, seen = [card.gpu.uuid for card in cards], list(machine.ask(LIST, devices.by_index(cards)))
    expect(seen == wanted, f"an engine that was given the indexes of {wanted} sees {seen}")
    return "CUDA numbers the GPUs as llmgw does"


def proof_computes(machine):
    for gpu in machine.gpus:
        machine.ask(proof.TORCH + "print(json.dumps(None))", devices.by_uuid([gpu.uuid]))
    return "each GPU multiplies matrices correctly"


def _foreign(card, engines=()):
    return gpu_memory.ours_and_foreign(card, engines)[1] or 0


@contextmanager
def _holding_memory(machine):
    """Yields a process that holds memory on the idlest GPU, and that GPU before it did."""
    before = min((machine.card(gpu.uuid) for gpu in machine.gpus), key=_foreign)
    with machine.started(HOLD, devices.by_uuid([before.gpu.uuid])) as (process, _):
        yield process, before
    # So that the next check does not count this memory.
    _wait_for(machine, before, lambda card: _foreign(card) < _foreign(before) + HELD / 2)


def _wait_for(machine, before, condition):
    """The first reading of that GPU that meets the condition, or else the last before patience ran out."""
    deadline = time.monotonic() + machine.patience
    while not condition(card := machine.card(before.gpu.uuid)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return card


def others_memory_is_counted(machine):
    with _holding_memory(machine) as (process, before):
        card = machine.card(before.gpu.uuid)
        grown = _foreign(card) - _foreign(before)
        expect(
            grown >= MOST_OF_IT,
            f"another program took {format_size(HELD)}, and llmgw counts {grown // MIB} MiB more",
        )
        ours, _ = gpu_memory.ours_and_foreign(card, [process.pid])
        if not dict(card.processes).get(process.pid):
            expect(
                not ours, f"llmgw takes {format_size(ours)} for an engine's, which nvidia-smi does not list"
            )
            return f"{format_size(grown)} counted; nvidia-smi hides pids here, so engines' memory counts as others'"
        left = _foreign(card, [process.pid]) - _foreign(before)
        expect(
            ours >= HELD and left < HELD / 2, f"{left // MIB} MiB of an engine's own memory counts as others'"
        )
    return f"{format_size(grown)} counted as another program's, and not when it is an engine's"


def stop_frees_the_memory(machine):
    before = min((machine.card(gpu.uuid) for gpu in machine.gpus), key=_foreign)
    foreign = _foreign(before)
    with machine.started(HOLD, devices.by_uuid([before.gpu.uuid])):
        taken = _foreign(machine.card(before.gpu.uuid)) - foreign
        expect(
            taken >= MOST_OF_IT,
            f"nvidia-smi shows {taken // MIB} MiB of the {format_size(HELD)} that was taken",
        )
    stopped_at = time.monotonic()
    card = _wait_for(machine, before, lambda card: not gpu_memory.unexplained(card, foreign, 0))
    held = gpu_memory.unexplained(card, foreign, 0)
    expect(not held, f"{held} is still in use {machine.patience:g} s after the stop")
    left = _foreign(card) - foreign
    expect(left <= gpu_memory.SLACK, f"llmgw would release the GPU while {left // MIB} MiB is still in use")
    return f"{format_size(taken)} was back {time.monotonic() - stopped_at:.1f} s after SIGKILL"


CHECKS = {
    "GPUs": gpus_are_found,
    "inventory against nvidia-smi": inventory_agrees_with_nvidia_smi,
    "inventory against torch": inventory_agrees_with_torch,
    "engine user": engine_user_has_access,
    "assignment by UUID": assignment_by_uuid,
    "assignment by index": assignment_by_index,
    "proof": proof_computes,
    "others' memory": others_memory_is_counted,
    "stop": stop_frees_the_memory,
}
