"""What a new install must compute before it is put to use."""

from dataclasses import dataclass, field
from pathlib import Path

from llmgw.engines import toolchain

# Small whole numbers, so that every sum is exact in 16 bits and the answer is known.
TORCH = """
import torch
threes = torch.full((64, 64), 3.0, dtype=torch.float16, device="cuda")
assert (got := (threes @ threes).float().mean().item()) == 576, f"a product of matrices gave {got}, not 576"
"""
# Triton builds its binding to the driver on first use. The rest is built as FlashInfer builds its kernels.
_TRITON = """
import triton
triton.runtime.driver.active.get_current_target()
"""
NVCC = """
import os, subprocess
cuda = os.environ["CUDA_HOME"]
with open("k.cu", "w") as source:
    source.write("#include <curand_kernel.h>\\n__global__ void k(float *x) { *x = 1; }")
subprocess.run([f"{cuda}/bin/nvcc", f"-I{cuda}/include", "-Xcompiler=-fPIC", "-c", "k.cu"], check=True)
libraries = [f"-L{cuda}/lib64", f"-L{cuda}/lib64/stubs", "-lcudart", "-lcuda"]
subprocess.run(["c++", "-shared", "k.o", *libraries, "-o", "k.so"], check=True)
"""


@dataclass(frozen=True)
class Proof:
    """A command that makes a new install compute something, to show that it works."""

    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    model_file: str | None = None
    """Where the command expects a tiny GGUF model, in its working directory."""


def with_torch(prefix: Path, own_kernels: str) -> Proof:
    """A product of matrices, then the engine's own script, then the install's compilers if it has any."""
    python, script = [f"{prefix}/bin/python", "-I", "-c"], TORCH + own_kernels
    if cuda_home := toolchain.cuda_home(prefix):
        return Proof([*python, script + _TRITON + NVCC], {"CUDA_HOME": cuda_home})
    return Proof([*python, script])
