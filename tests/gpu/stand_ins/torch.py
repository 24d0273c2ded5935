"""A stand-in for the little of torch that `tests.gpu.node` uses. `machine.json` beside it describes the machine.

Memory on a GPU is an open file named after it, which the stand-in nvidia-smi finds in /proc and which ends with
its process.
"""

import json
import os
from pathlib import Path
from types import SimpleNamespace

MACHINE = json.loads(Path(__file__).with_name("machine.json").read_text())
FAULT = MACHINE["fault"]
float16 = uint8 = None


def _visible():
    uuids, given = MACHINE["uuids"], os.environ.get("CUDA_VISIBLE_DEVICES")
    if given is None or (FAULT == "shows every GPU" and "," not in given):
        return uuids
    order = uuids[::-1] if FAULT == "counts backwards" else uuids
    return [order[int(each)] if each.isdigit() else each for each in given.split(",") if each]


def _properties(number):
    major = 8 if FAULT == "another capability" else 9
    uuid = _visible()[number].removeprefix("GPU-")
    return SimpleNamespace(uuid=uuid, major=major, minor=0, total_memory=81089 * 2**20)


cuda = SimpleNamespace(
    device_count=lambda: len(_visible()), get_device_properties=_properties, synchronize=lambda: None
)


def ones(size, dtype, device):
    if FAULT == "closed devices" and size == 1:
        raise RuntimeError("No CUDA GPUs are available")
    os.memfd_create(f"{_visible()[0]}={size // 2**20 + 500}")


class Uniform:
    """A square matrix whose elements are all the same."""

    def __init__(self, size, value):
        self.size, self.value = size, value

    def __matmul__(self, other):
        return Uniform(self.size, 0 if FAULT == "wrong product" else self.size * self.value * other.value)

    def float(self):
        return self

    def mean(self):
        return self

    def item(self):
        return self.value


def full(shape, value, dtype, device):
    return Uniform(shape[0], value)
