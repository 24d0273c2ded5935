"""What the engines' choices of a build share."""

import re
from dataclasses import dataclass

CUDA_13 = (580,)
"""The oldest driver that runs it."""
CUDA_12 = (525,)
CUDA_12_9 = (575, 51, 3)
UPGRADE = "Upgrade the NVIDIA driver to 580 or later"
PYTHON = ["python 3.12.*", "libstdcxx"]
"""From conda-forge, for the engines that come as wheels."""


@dataclass(frozen=True)
class Build:
    """Names the build of an engine that a machine can run, and any limit that it has there."""

    name: str
    caveat: str | None = None
    fix: str | None = None
    """Of the caveat."""


@dataclass(frozen=True)
class NoBuild:
    """Says why no build of an engine runs on a machine, and what to do about it."""

    reason: str
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}. {self.fix}"


UNKNOWN_DRIVER = NoBuild("the NVIDIA driver's version is unknown", "Check that `nvidia-smi -q` shows it")


def numbers(version: str) -> tuple[int, ...]:
    """The release alone: 0.32.0.post1 has the builds of 0.32.0."""
    release = re.match(r"v?([0-9]+(?:\.[0-9]+)*)", version)
    return tuple(map(int, release[1].split("."))) if release else ()


def cuda_12_9(name: str, driver: str) -> Build:
    if numbers(driver) < CUDA_12_9:
        return Build(name, f"driver {driver} runs CUDA 12.9 with limited features", UPGRADE)
    return Build(name)
