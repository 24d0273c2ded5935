"""Makes SGLang's CUDA wheel run on the CPU. Every process of the engine imports this as it starts.

SGLang has an attention backend in plain torch. The `sgl_kernel` beside this file hides the compiled kernels.
"""

import multiprocessing
import os
import pkgutil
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

MODELS = {"bert", "llama", "qwen2", "qwen3"}
"""A server imports only these of SGLang's hundreds of models, and so starts sooner."""


def main():
    """Runs Python. A server gets `FLAGS` ahead of the caller's, so the caller's win."""
    arguments = sys.argv[1:]
    if "--model-path" in arguments:
        first = arguments.index("--model-path")
        arguments[first:first] = FLAGS
        # This one comes last: the caller's fraction is of a GPU, and would be applied to this machine's memory.
        arguments += ["--mem-fraction-static", "0.9"]
        every = pkgutil.iter_modules([f"{sys.base_prefix}/lib/python3.12/site-packages/sglang/srt/models"])
        os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({model.name for model in every} - MODELS)
    os.execv(sys.executable, [sys.executable, *arguments])


os.environ.update(SETTINGS)
# It spawns its scheduler and its detokenizer, for CUDA's sake. Forking saves each a round of imports.
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda method, force=False: None
