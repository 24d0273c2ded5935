"""llama.cpp: its packages, and which of them a machine can run."""

from collections.abc import Iterable
from pathlib import Path

from llmgw.engines.cuda import CUDA_12, CUDA_13, UNKNOWN_DRIVER, UPGRADE, Build, NoBuild, cuda_12_9, numbers
from llmgw.engines.packages import CPU, CondaPackage
from llmgw.engines.proof import Proof

DEFAULT_VERSION = "9222"
PROGRAM = "bin/llama-server"
ASK_VERSION: tuple[str, ...] = ("--version",)
_CUDA_OF = {"cuda130": "13.0", "cuda129": "12.9"}
PUBLISHED: tuple[str, ...] = (*_CUDA_OF, CPU)


def default_version(build: str) -> str:
    """Not every version is published for CUDA, so there it is the newest that is."""
    return f"<={DEFAULT_VERSION}" if build in _CUDA_OF else DEFAULT_VERSION


def packages(version: str, build: str) -> CondaPackage:
    return CondaPackage("llama.cpp", f"llama.cpp {version} {build}*", _CUDA_OF.get(build))


def proof(prefix: Path, on_gpu: bool) -> Proof:
    # With the device named, it fails where it would otherwise fall back to Vulkan or the CPU.
    command = [f"{prefix}/bin/llama-bench", "--device", "CUDA0" if on_gpu else "none", "-ngl", "99"]
    command += ["-m", "tiny.gguf", "-p", "32", "-n", "4", "-r", "1", "-t", "1", "--verbose"]
    return Proof(command, model_file="tiny.gguf")


def choose(
    version: str, driver: str | None, capabilities: Iterable[str | None], build: str = "auto"
) -> Build | NoBuild:
    """The CUDA build for these GPUs. The CPU's is what is left where there is none."""
    wanted = set(capabilities)
    on_cpu = f"The {CPU} build needs no GPU"
    if not wanted or build == CPU:
        return NoBuild("llama.cpp has no usable NVIDIA GPU", on_cpu)
    if driver is None:
        return UNKNOWN_DRIVER
    # Each CUDA release drops the oldest GPUs: 12 those before Maxwell, and 13 those before Turing.
    oldest = min((each for each in wanted if each), key=numbers, default="7.5")
    if numbers(driver) >= CUDA_13 and numbers(oldest) >= (7, 5) and build != "cuda129":
        return Build("cuda130")
    if build == "cuda130":
        lacking = f"driver {driver}" if numbers(driver) < CUDA_13 else f"compute capability {oldest}"
        return NoBuild(f"llama.cpp's cuda130 build does not run with {lacking}", "Choose the build auto")
    if numbers(oldest) < (5, 0):
        return NoBuild(f"no CUDA build of llama.cpp covers compute capability {oldest}", on_cpu)
    if numbers(driver) < CUDA_12:
        return NoBuild(f"driver {driver} runs neither CUDA 13 nor CUDA 12.9", UPGRADE)
    return cuda_12_9("cuda129", driver)
