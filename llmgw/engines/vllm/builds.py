"""vLLM: which of its builds a machine can run."""

from collections.abc import Iterable
from pathlib import Path

from llmgw.engines.cuda import CUDA_12, CUDA_13, UNKNOWN_DRIVER, UPGRADE, Build, NoBuild, cuda_12_9, numbers
from llmgw.engines.packages import ReleasedWheel, Wheels
from llmgw.engines.proof import Proof, with_torch

DEFAULT_VERSION = "0.32.0"
LAST_WITH_CUDA_12 = "0.32.0"
PROGRAM = "bin/vllm"
ASK_VERSION: tuple[str, ...] = ("--version",)
PUBLISHED: tuple[str, ...] = ("cu13", "cu129")
TO_GET_CUDA_12 = f"{UPGRADE}, or set engines.vllm.version to {LAST_WITH_CUDA_12} in server.yaml"

_IN_BOTH = frozenset({"7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0"})
_IN_CUDA_13 = _IN_BOTH | {"10.3", "12.1"}
_OWN_KERNEL = """
from vllm import _custom_ops
normed = torch.full((64, 64), 0.0, dtype=torch.float16, device="cuda")
_custom_ops.rms_norm(normed, threes, torch.full((64,), 2.0, dtype=torch.float16, device="cuda"), 1e-6)
assert abs((got := normed.float().mean().item()) - 2) < 0.01, f"vLLM's own kernel gave {got}, not 2"
"""


def default_version(build: str) -> str:
    return DEFAULT_VERSION


def packages(version: str, build: str) -> Wheels:
    if build != "cu129":
        return Wheels(f"vllm=={version}")
    released = ReleasedWheel(
        repository="vllm-project/vllm",
        tag=f"v{version}",
        # The tag for glibc varies from release to release.
        pattern=r"vllm-[\w.]+\+cu129-[\w.-]+\.whl",
        described_as="CUDA 12.9 wheel",
        torch_build="cu129",
        fix=TO_GET_CUDA_12,
    )
    return Wheels(f"vllm=={version}", released=released)


def proof(prefix: Path, on_gpu: bool) -> Proof:
    return with_torch(prefix, _OWN_KERNEL)


def choose(
    version: str, driver: str | None, capabilities: Iterable[str | None], build: str = "auto"
) -> Build | NoBuild:
    wanted = set(capabilities)
    known = {each for each in wanted if each}
    if not wanted:
        return NoBuild("vLLM needs an NVIDIA GPU, and there is no usable one", "Use llama.cpp on this node")
    if uncovered := sorted(known - _IN_CUDA_13):
        return NoBuild(
            f"no build of vLLM {version} covers compute capability {', '.join(uncovered)}",
            "Use llama.cpp on these GPUs, or supply a vLLM that covers them with --vllm-bin",
        )
    if driver is None:
        return UNKNOWN_DRIVER
    runs_13 = numbers(driver) >= CUDA_13
    if runs_13 and build != "cu129":
        return Build("cu13")
    if build == "cu13":
        return NoBuild(f"driver {driver} cannot run the cu13 build", f"{UPGRADE}, or choose the build auto")
    why_12, fix = f"driver {driver} cannot run", None
    if runs_13:
        why_12, fix = "the cu129 build is not", "Choose the build auto"
    if newer := sorted(known - _IN_BOTH):
        return NoBuild(f"compute capability {', '.join(newer)} needs CUDA 13, which {why_12}", fix or UPGRADE)
    if numbers(driver) < CUDA_12:
        return NoBuild(f"driver {driver} runs neither CUDA 13 nor CUDA 12.9", UPGRADE)
    if numbers(version)[:3] > numbers(LAST_WITH_CUDA_12):
        return NoBuild(f"vLLM {version} is built only for CUDA 13, which {why_12}", fix or TO_GET_CUDA_12)
    return cuda_12_9("cu129", driver)
