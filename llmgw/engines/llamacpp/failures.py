"""Why llama.cpp fails, by the words in its log.

The cause is logged first, and each caller then adds that it failed too.
"""

import re
import signal

from llmgw.engines import failures
from llmgw.engines.failures import Error, KnownFailure, Run

_PREFIX = re.compile(r"(?:[\d.]+ ([DIWE]) )?")
_UNMARKED_ERROR = re.compile(r"(?:\w+: )?(?:error|failed)\b")
_ABORT = re.compile(r"(CUDA error): |\S+:\d+: (GGML_ASSERT|fatal error)| +(what)\(\): ")
_SURVIVED = ("common_fit_params: encountered an error", "retrying without pipeline parallelism")
"""It goes on after these, so the errors before them did not end it."""
_CPU_INSTEAD = "ggml_cuda_init: "

_LESS = "lower `context` or `slots`"

KNOWN: tuple[KnownFailure, ...] = (
    KnownFailure(
        r"^error: invalid argument: (--?[\w.-]+)", failures.CORRECT_ARGS, "model", r"unknown flag \1"
    ),
    KnownFailure(
        r"^error: invalid argument", failures.CORRECT_ARGS, "model", "an argument belongs to no flag"
    ),
    KnownFailure(
        r'^error while handling argument "(-[\w.-]+)"',
        failures.CORRECT_ARGS,
        "model",
        r"the value of \1 is missing or wrong",
    ),
    KnownFailure(
        r'^error while handling environment variable "(\w+)"',
        "correct or remove it in `env`",
        "model",
        r"the value of \1 is wrong",
    ),
    KnownFailure(
        r"unknown (?:model architecture|pre-tokenizer type): '[\w.-]*'|invalid ggml type \d+",
        failures.NEWER_ENGINE,
        "model",
    ),
    KnownFailure(
        r"missing tensor '[\w.]+'|wrong number of tensors; expected \d+, got \d+|key not found in model: [\w.]+",
        "the GGUF was made for another version of llama.cpp; choose another `source`, or another version under "
        "`engines` in server.yaml",
        "model",
    ),
    KnownFailure(
        r"model is corrupted or incomplete|invalid magic characters", failures.SOUND_WEIGHTS, "node"
    ),
    KnownFailure(
        r"V cache quantization requires flash_attn|quantized V cache was requested, but this requires Flash Attention",
        "remove --cache-type-v from `args`, or add `--flash-attn, on`",
        "node",
    ),
    KnownFailure(
        r"chat template parsing error",
        "name a template that it can read with --chat-template in `args`",
        "model",
    ),
    KnownFailure(r"failed to apply lora adapter", "check that `adapters` were made for this model", "model"),
    KnownFailure(
        r"allocating [\d.]+ MiB on device \d+: cudaMalloc failed: out of memory|CUDA error: out of memory",
        failures.MORE_MEMORY,
        "node",
        while_serving=True,
    ),
    KnownFailure(
        r"insufficient memory \(attempted to allocate [\d.]+ MB\)|failed to allocate CPU buffer of size \d+",
        f"{_LESS}, or {failures.MORE_HOST_MEMORY}",
        "node",
    ),
    KnownFailure(
        r"CUDA error: no kernel image is available for execution on the device",
        failures.OTHER_GPU,
        "node",
        while_serving=True,
    ),
    KnownFailure(
        r"CUDA error: (?:an illegal memory access was encountered|uncorrectable ECC error|unspecified launch failure)",
        failures.CHECK_THE_GPU,
        "transient",
        while_serving=True,
    ),
)


def errors(run: Run) -> list[Error]:
    """Once it serves, it logs an error for each bad request, and only an abort ends it."""
    found: list[Error] = []
    for number, line in enumerate(run.lines):
        prefix = _PREFIX.match(line)
        assert prefix, "the prefix is optional"
        level, text = prefix[1], line[prefix.end() :]
        is_error = level == "E" or (level is None and _UNMARKED_ERROR.match(text))
        if any(words in text for words in _SURVIVED) and not run.served:
            found.clear()
        elif run.exit_code == -signal.SIGABRT and (abort := _ABORT.match(text)):
            found.append(Error(abort[1] or abort[2] or "a C++ exception", text.strip(), number))
        elif is_error and run.exit_code > 0 and not run.served and not text.startswith(_CPU_INSTEAD):
            found.append(Error("an error", text.strip(), number))
    return found
