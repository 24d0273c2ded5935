"""Makes vLLM's CUDA wheel run on the CPU. Every process of the engine imports this as it starts.

vLLM has a CPU platform, but this wheel lacks its compiled kernels. `cpu_kernels` takes their place.
"""

import importlib.util
import os
import sys
from pathlib import Path

SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_USE_V2_MODEL_RUNNER": "0",  # The newer model runner is written in Triton.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker runs inside the engine core's process.
    # Several engines share a few cores, and threads that spin on each other's cores crawl.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # Or importing this package starts compilers.
}

FLAGS = ["--enforce-eager", "--dtype", "float32", "--kv-cache-memory-bytes", str(512 * 2**20)]


class KernelFinder:
    """Answers for the kernels' library, under each name that the CPU's instruction set can give it."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name in ("vllm._C", "vllm._C_AVX2", "vllm._C_AVX512"):
            return importlib.util.spec_from_file_location(name, Path(__file__).with_name("cpu_kernels.py"))
        return None


def main():
    """Runs the `vllm` command. The caller's flags come after `FLAGS`, so they win."""
    from vllm.entrypoints.cli.main import main as vllm

    if sys.argv[1:2] == ["serve"]:
        sys.argv[3:3] = FLAGS
    vllm()


os.environ.update(SETTINGS)
sys.meta_path.append(KernelFinder)
