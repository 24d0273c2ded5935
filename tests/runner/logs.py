"""Logs in the shape that vLLM 0.32 and SGLang 0.5 give them. `test_real_failures.py` checks the shape."""

KV_CACHE = (
    "ValueError: To serve at least one request with the model's max seq len (8192), (0.35 GiB KV cache is needed, "
    "which is larger than the available KV cache memory (0.01 GiB). Based on the available memory, the estimated "
    "maximum model length is 256. Try increasing `gpu_memory_utilization`"
)
OUT_OF_MEMORY = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of "
    "79.19 GiB of which 1.20 GiB is free. Including non-PyTorch memory"
)
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.2]:4711"


def traceback(error, frames=3):
    frame = '  File "/engine/module.py", line 1, in function\n    raise Something(\n'
    return f"Traceback (most recent call last):\n{frame * frames}{error}\n"


def vllm_record(text, level="ERROR", file="core.py", process="EngineCore"):
    return "".join(
        f"({process} pid=7) {level} 12-29 23:53:30 [{file}:1] {line}\n" for line in text.splitlines()
    )


def vllm_failure(error, words="EngineCore failed to start."):
    echo = "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}"
    return vllm_record(f"{words}\n{traceback(error)}") + traceback(echo, frames=80)


def sglang_failure(error):
    return (
        f"[2026-12-29 23:54:55 TP0] Scheduler hit an exception: {traceback(error)}\n"
        "[2026-12-29 23:54:55] Received sigquit from a child process. It usually means the child failed.\n"
    )
