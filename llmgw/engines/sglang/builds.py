"""SGLang: whether a machine can run it."""

from collections.abc import Iterable
from pathlib import Path

from llmgw.engines.cuda import CUDA_13, UNKNOWN_DRIVER, UPGRADE, Build, NoBuild, numbers
from llmgw.engines.packages import Wheels
from llmgw.engines.proof import Proof, with_torch

DEFAULT_VERSION = "0.5.23"
LAST_WITH_CUDA_12 = "0.5.19"
PROGRAM = "bin/python"
ASK_VERSION: tuple[str, ...] = ("-c", "from importlib.metadata import version; print(version('sglang'))")
PUBLISHED: tuple[str, ...] = ("cu13",)


def default_version(build: str) -> str:
    return DEFAULT_VERSION


def packages(version: str, build: str) -> Wheels:
    # Some of its dependencies are only ever pre-releases.
    return Wheels(f"sglang=={version}", prereleases=True)


def proof(prefix: Path, on_gpu: bool) -> Proof:
    # This loads the kernels for the GPU at hand. Calling one could start a compiler.
    return with_torch(prefix, "import sglang, sgl_kernel")


def choose(
    version: str, driver: str | None, capabilities: Iterable[str | None], build: str = "auto"
) -> Build | NoBuild:
    """There is one build, whatever `build` says."""
    wanted = set(capabilities)
    if not wanted:
        return NoBuild("SGLang needs an NVIDIA GPU, and there is no usable one", "Use llama.cpp on this node")
    if old := sorted(each for each in wanted if each and numbers(each) < (7, 5)):
        return NoBuild(
            f"SGLang {version} does not run on compute capability {', '.join(old)}",
            "Use llama.cpp on these GPUs",
        )
    if driver is None:
        return UNKNOWN_DRIVER
    if numbers(driver) < CUDA_13:
        return NoBuild(
            f"SGLang needs CUDA 13, which driver {driver} cannot run",
            f"{UPGRADE}, or supply the CUDA 12 build of SGLang {LAST_WITH_CUDA_12} with --sglang-python",
        )
    return Build("cu13")
