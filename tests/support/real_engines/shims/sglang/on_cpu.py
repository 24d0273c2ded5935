"""Makes SGLang's CUDA wheel run on the CPU. Every process of the engine imports this as it starts.

SGLang has an attention backend in plain torch. The `sgl_kernel` beside this file hides the compiled kernels.
"""

import os
import sys

SETTINGS = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",  # Several engines share a few cores.
}

FLAGS = [
    *("--device", "cpu"),
    *("--attention-backend", "torch_native"),
    *("--lora-backend", "torch_native"),
    *("--dtype", "float32"),
    *("--max-total-tokens", "49152"),
    "--disable-overlap-schedule",
]


def main():
    """Runs Python. A server gets `FLAGS` ahead of the caller's, so the caller's win."""
    arguments = sys.argv[1:]
    if "--model-path" in arguments:
        first = arguments.index("--model-path")
        arguments[first:first] = FLAGS
    os.execv(sys.executable, [sys.executable, *arguments])


os.environ.update(SETTINGS)
