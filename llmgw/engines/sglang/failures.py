"""Why SGLang fails, by the words in its log.

The cause is logged by a scheduler. The main process then kills itself, so its exit code says nothing.
"""

import re

from llmgw.engines import failures, torch_failures, tracebacks
from llmgw.engines.failures import Error, KnownFailure, Run

_PREFIX = re.compile(r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^\]]*\] ")
_FATAL = re.compile(rf"{_PREFIX.pattern}(?:\w+ hit an exception|Initialization failed\. warmup error): ")

KNOWN: tuple[KnownFailure, ...] = (
    KnownFailure(
        r"Loaded weights leave no GPU memory for the KV cache|Not enough memory(?=\. Please try to increase)",
        "give the profile more `gpus` or a larger `gpu_memory`",
        "node",
        r"KV cache too small: \g<0>",
    ),
    KnownFailure(
        r"Not enough GPU memory for hybrid \S+ state cache\. Computed max_mamba_cache_size=-?\d+"
        r"|Hybrid \S+ state cache is too small to serve any requests\. max_mamba_cache_size=-?\d+",
        "lower `slots`, or give the profile more `gpus` or a larger `gpu_memory`",
        "node",
    ),
    KnownFailure(
        r"The memory capacity is unbalanced\. Some GPUs may be occupied by other processes",
        failures.FREE_THE_GPU,
        "node",
    ),
    KnownFailure(
        r"context_length \(\d+\) is greater than the derived context_length \(\d+\)",
        failures.SHORTER_CONTEXT,
        "model",
    ),
    KnownFailure(
        r"Unsupported tool_call_parser",
        "correct `tool_parser`, or set it to `none`",
        "model",
        "the engine has no such tool parser",
    ),
    KnownFailure(r"\w+ has no SGlang implementation", failures.NEWER_ENGINE, "model"),
    KnownFailure(r"SGLang only supports sm75 and above", "name a newer `gpu_class` in the profile", "node"),
    KnownFailure(
        r"Artifact not found locally",
        "choose other kernels with --attention-backend or --moe-runner-backend in `args`",
        "node",
        "FlashInfer lacks a prebuilt kernel, and may not download it (Artifact not found locally)",
    ),
    *torch_failures.KNOWN,
)


def errors(run: Run) -> list[Error]:
    return tracebacks.errors(run, _PREFIX, _FATAL)
