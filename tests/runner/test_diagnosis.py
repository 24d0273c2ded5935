"""What is read from a log. The errors' words are those of the engines' source."""

import pytest

from llmgw.engines.failures import diagnose
from llmgw.engines.registry import ENGINES
from llmgw.proto.runner import LOG_TAIL_CHARS
from tests.runner.logs import (
    KV_CACHE,
    LOST_PEER,
    OUT_OF_MEMORY,
    sglang_failure,
    traceback,
    vllm_failure,
    vllm_record,
)

WHILE_SERVING = "EngineCore encountered a fatal error."


def read(log, engine="vllm", code=1, served=False, command=()):
    return diagnose(ENGINES[engine].failures, log, command, exit_code=code, served=served)


def test_the_cause_is_found_above_a_second_traceback_and_ends_the_tail():
    log = "loading\n" * 1000 + vllm_failure(KV_CACHE)
    assert "KV cache" not in log[-LOG_TAIL_CHARS:]
    found = read(log)
    assert all(figure in found.cause for figure in ("8192", "0.35 GiB", "0.01 GiB", "256"))
    assert "`context`" in found.fix
    assert found.log_tail.endswith(KV_CACHE + "\n") and len(found.log_tail) == LOG_TAIL_CHARS


@pytest.mark.parametrize(
    ("error", "cause", "fix", "kind"),
    [
        ("ValueError: No available memory for the cache blocks. Try", "KV cache too small", "`gpus`", "node"),
        (
            "ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (97). Each decode",
            "blocks (97)",
            "`slots`",
            "node",
        ),
        (
            "ValueError: Free memory on device cuda:0 (40.1/79.19 GiB) on startup is less than desired GPU memory "
            "utilization (0.92, 72.85 GiB). Decrease",
            "72.85 GiB",
            "other programs",
            "node",
        ),
        (OUT_OF_MEMORY, "1.20 GiB is free", "`gpu_memory`", "node"),
        (
            "ValueError: The quantization method modelopt_fp4 is not supported for the current GPU. Minimum "
            "capability: 75. Current capability: 70.",
            "capability: 70",
            "`gpu_class`",
            "node",
        ),
        (
            "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before "
            "calling NumCudaDevices() that might have already set an error? Error 802: system not yet initialized",
            "802",
            "Fabric Manager",
            "node",
        ),
        (
            "RuntimeError: Artifact not found locally: a.cubin (looked at",
            "FlashInfer",
            "--moe-backend",
            "node",
        ),
        ("RuntimeError: Failed to find C compiler. Please specify", "C compiler", "build-essential", "node"),
        (
            "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:94, unhandled system error (run with",
            "unhandled system error",
            "NCCL_DEBUG",
            "transient",
        ),
        (
            "KeyError: 'invalid tool call parser: x (chose from { a })'",
            "tool parser",
            "`tool_parser`",
            "model",
        ),
        (
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n  Value error, The "
            "repository /w contains custom code which must be executed to correctly load the model.",
            "its own code",
            "trust_remote_code",
            "model",
        ),
        (LOST_PEER, "lost another rank", "other ranks", "peer"),
    ],
)
def test_a_known_failure_of_vllm_has_its_figures_and_its_fix(error, cause, fix, kind):
    found = read(vllm_failure(error))
    assert (cause in found.cause, fix in found.fix, found.kind) == (True, True, kind), found


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        ("ValueError: Loaded weights leave no GPU memory for the KV cache under --mem", "`gpus`"),
        (
            "RuntimeError: Not enough GPU memory for hybrid (mamba/linear-attention) state cache. Computed "
            "max_mamba_cache_size=-3 (total",
            "`slots`",
        ),
        ("Exception: Capture cuda graph failed: " + OUT_OF_MEMORY.partition(": ")[2], "`gpu_memory`"),
    ],
)
def test_sglang_has_a_cause_although_it_kills_itself(error, fix):
    found = read(sglang_failure(error), "sglang", code=-9)
    assert (fix in found.fix, found.kind) == (True, "node")
    assert found.log_tail.endswith(error + "\n")


def test_a_missing_header_is_taken_from_the_compiler():
    log = "/tmp/main.c:5:10: fatal error: Python.h: No such file or directory\n"
    failure = vllm_failure(
        "subprocess.CalledProcessError: Command '['gcc']' returned non-zero exit status 1."
    )
    assert "python3-dev" in read(log + failure).fix


def test_an_unknown_failure_gives_the_first_error_and_may_be_tried_again():
    handled = "KeyError: 'x'\n\nDuring handling of the above exception, another exception occurred:\n\n"
    found = read(vllm_failure(handled + traceback("NovelError: the flux is 88")))
    assert (found.cause, found.fix, found.kind) == ("NovelError: the flux is 88", "", "transient")


def test_a_workers_own_error_comes_before_another_workers_loss_of_it():
    lost = vllm_record(f"WorkerProc failed to start.\n{traceback(LOST_PEER)}", file="multiproc_executor.py")
    assert read(lost + vllm_failure(OUT_OF_MEMORY)).kind == "node"


@pytest.mark.parametrize("level", ["WARNING", "ERROR"])
def test_what_the_engine_survived_is_not_the_cause(level):
    sanitize = vllm_record(traceback("RuntimeError: Could not find nvcc"), level, "probe.py")
    assert read(sanitize + vllm_failure("NovelError: it")).cause == "NovelError: it"
    assert read(sanitize + traceback("NovelError: it")).cause == "NovelError: it"
    assert read(sanitize, code=-9).cause == ""
    assert read(sanitize + "loading\n" * 100).cause == ""


def test_a_request_is_neither_taken_for_the_cause_nor_quoted():
    prompt = f"\n{WHILE_SERVING}\n{traceback(KV_CACHE)}{traceback(OUT_OF_MEMORY)}"
    logged = vllm_record(prompt, "INFO") + vllm_record(traceback(f"ValueError: {prompt}"), file="serving.py")
    assert read(logged, served=True).cause == ""
    found = read(logged + vllm_failure("ValueError: cannot handle 'my diary'", WHILE_SERVING), served=True)
    assert found.cause == "ValueError"
    assert "Tried to allocate" in read(vllm_failure(OUT_OF_MEMORY, WHILE_SERVING), served=True).cause


def test_the_values_of_arguments_are_not_quoted():
    command = ["vllm", "serve", "/w", "--hf-token", "hf_abc", "--x=first,second", "-c", '{"key": "in json"}']
    found = read(vllm_failure("OSError: no hf_abc, second or 'in json' for key"), command=command)
    assert found.cause == "OSError: no <--hf-token>, <--x> or '<-c>' for key"
    for said in ("unrecognized arguments: --token=hf_abc", "argument --token: invalid int value: 'hf_abc'"):
        found = read(f"usage: vllm\nvllm serve: error: {said}\n", code=2)
        assert ("--token" in found.cause, "hf_abc" in found.cause, found.kind) == (True, False, "model")


def test_llamacpp_on_a_full_gpu_and_after_a_bad_request():
    full = "0.01.2.3 E ggml_backend_cuda_buffer_type_alloc_buffer: allocating 512.00 MiB on device 0: "
    full += "cudaMalloc failed: out of memory\n0.01.2.4 E main: exiting due to model loading error\n"
    assert "512.00 MiB" in read(full, "llamacpp").cause
    survived = (
        full + "0.01.2.5 W llama_context: retrying without pipeline parallelism\n0.02.0.0 E load: novel\n"
    )
    assert read(survived, "llamacpp").cause == "load: novel"
    request = "0.09.0.0 E srv send_error: unknown model architecture: 'x'\n"
    assert read(request, "llamacpp", code=-11, served=True).cause == ""
    aborted = request + "ggml.c:12: GGML_ASSERT(n > 0) failed\n"
    assert read(aborted, "llamacpp", code=-6, served=True).cause == "GGML_ASSERT"
