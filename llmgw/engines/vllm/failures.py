"""Why vLLM fails, by the words in its log.

The cause is logged by a worker or the engine core. Each process above it then adds a traceback of its own.
"""

import re

from llmgw.engines import failures, torch_failures, tracebacks
from llmgw.engines.failures import Error, KnownFailure, Run

_PROCESS = r"(?:\([^()]{1,60} pid=\d+\) )?"
_TIME = r"\d\d-\d\d \d\d:\d\d:\d\d"
_PREFIX = re.compile(rf"{_PROCESS}(?:[A-Z]+ {_TIME} \[[^\]]*\] ?)?")
_FATAL = re.compile(
    rf"{_PROCESS}ERROR {_TIME} \[[\w./]*(?:core|multiproc_executor)\.py:\d+\] "
    r"(?:EngineCore (?:failed to start|encountered a fatal error)|WorkerProc (?:failed|hit an exception))"
)

KNOWN: tuple[KnownFailure, ...] = (
    KnownFailure(
        r"max seq len \((\d+)\), \(?([\d.]+ GiB) KV cache is needed, which is larger than the available KV cache "
        r"memory \((-?[\d.]+ GiB)\)\.( Based on the available memory, the estimated maximum model length is \d+)?",
        "lower `context`, or give the profile more `gpus` or a larger `gpu_memory`",
        "node",
        r"KV cache too small: for one request of \1 tokens, \2 KV cache is needed, which is larger than the "
        r"available KV cache memory (\3).\4",
    ),
    KnownFailure(
        r"No available memory for the cache blocks",
        "give the profile more `gpus` or a larger `gpu_memory`, or lower `slots`",
        "node",
        r"KV cache too small: \g<0>",
    ),
    KnownFailure(
        r"max_num_seqs \(\d+\) exceeds available Mamba cache blocks \(\d+\)",
        "lower `slots` to that number of blocks, or give the profile more `gpus` or a larger `gpu_memory`",
        "node",
    ),
    KnownFailure(
        r"Free memory on device (?:\S+ )?\([\d./]+ GiB\) on startup is less than [^(]+\([\d.]+, [\d.]+ GiB\)",
        failures.FREE_THE_GPU,
        "node",
    ),
    KnownFailure(
        r"CUDA out of memory occurred when warming up \w+ with \d+ dummy requests", "lower `slots`", "node"
    ),
    KnownFailure(
        r"Error in memory profiling\. Initial free memory [\d.]+ GiB, current free memory [\d.]+ GiB",
        "keep other programs off the GPU while the engine loads",
        "transient",
    ),
    KnownFailure(
        r"max_model_len \(\d+\) is greater than the derived max_model_len \([^)]*\)",
        failures.SHORTER_CONTEXT,
        "model",
    ),
    KnownFailure(
        r"invalid (tool|reasoning)(?: call)? parser",
        "correct `tool_parser` or `reasoning_parser`, or set it to `none`",
        "model",
        r"the engine has no such \1 parser",
    ),
    KnownFailure(
        r"Model architecture \w+ was supported in vLLM until v[\d.]+, and is not supported anymore",
        "choose that version under `engines` in server.yaml, or another `engine`",
        "model",
    ),
    KnownFailure(
        r"Total number of attention heads \(\d+\) must be divisible by tensor parallel size \(\d+\)",
        "give the profile a number of `gpus` that divides the heads",
        "model",
    ),
    KnownFailure(r"\w+ does not support LoRA yet", "remove `adapters`", "model"),
    KnownFailure(r"Following weights were not initialized from checkpoint", failures.SOUND_WEIGHTS, "model"),
    KnownFailure(
        r"Bfloat16 is only supported on GPUs with compute capability of at least 8\.0",
        "add `--dtype, half` to `args`, or name a newer `gpu_class` in the profile",
        "node",
    ),
    KnownFailure(
        r"torch\.\w+ is not supported for quantization method \w+\. Supported dtypes: \[[^\]]*\]",
        "name one of those with --dtype in `args`",
        "model",
    ),
    KnownFailure(
        r"No valid attention backend found",
        "remove --attention-backend, --kv-cache-dtype and --block-size from `args`, or name a newer `gpu_class`",
        "node",
    ),
    KnownFailure(
        r"Artifact not found locally",
        "choose other kernels with --moe-backend or --attention-backend in `args`",
        "node",
        "FlashInfer lacks a prebuilt kernel, and may not download it (Artifact not found locally)",
    ),
    *torch_failures.KNOWN,
    KnownFailure(
        r"Failed core proc\(s\): \{[^}]*: -9\b",
        failures.MORE_HOST_MEMORY,
        "transient",
        "the engine core was killed as it loaded, as happens when the node runs out of memory",
    ),
)


def errors(run: Run) -> list[Error]:
    return tracebacks.errors(run, _PREFIX, _FATAL)
