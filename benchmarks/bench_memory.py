"""The memory estimate against the peak resident memory of real llama.cpp, worked as hard as it can be."""

import random
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.figures import report
from llmgw.artifacts import conda, weights
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.layout import lay_out
from llmgw.engines.fitting import changed, need_of
from llmgw.engines.launch import Setting
from llmgw.engines.llamacpp import builds as llamacpp
from llmgw.engines.llamacpp.command import ALLOCATOR, PROMPT_CACHE_MIB, SLOTS, launch
from llmgw.engines.memory import Workload
from llmgw.proto.calls import ShardSpec
from llmgw.proto.models import Profile
from llmgw.proto.runner import ENGINE_SOCKET
from tests.artifacts.models import ignore, save_llama
from tests.support.places import cache_folder
from tests.support.waiting import until

PROFILE = Profile(args=["--threads", "1"])
MIB = 2**20
SHORT = 128
# Little arithmetic for each byte of KV cache, so that the cache is most of its memory and fills quickly.
WIDE = {
    "hidden_size": 64,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
}
CASES = {
    "chat": ("hf:HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0", (512, 1024)),
    "wide": (None, (512, 2048, 4096)),
    "embed": ("hf:sentence-transformers/all-MiniLM-L6-v2", (128, 256, 512)),
}


@contextmanager
def engine(program, model, task, context, folder):
    shard = ShardSpec(
        replica="r1",
        node="n1",
        model="m",
        task=task,
        context=context,
        profile=PROFILE,
        gpus=[],
        load_timeout=120,
        backoff=1,
        finish_streams=1,
    )
    line = launch(shard, Setting(str(program), str(model), home="")).command
    process = subprocess.Popen(
        line, cwd=folder, env=ALLOCATOR, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    transport = httpx.HTTPTransport(uds=str(folder / ENGINE_SOCKET))
    try:
        with httpx.Client(
            transport=transport, base_url="http://engine", timeout=1200, headers={"Connection": "close"}
        ) as client:

            def ready():
                assert process.poll() is None, f"llama.cpp exited: {line}"
                with suppress(httpx.TransportError):
                    return client.get("/health").is_success

            until(ready, "llama.cpp")
            yield process.pid, client
    finally:
        process.kill()
        process.wait()
        (folder / ENGINE_SOCKET).unlink(missing_ok=True)


def work(client, pinned, context):
    shape, draw = pinned.shape, random.Random(context)

    def send(length, count):
        prompts = [[draw.randrange(33, shape.vocabulary - 8) for _ in range(length)] for _ in range(count)]
        if pinned.task == "embed":
            path, bodies = "/v1/embeddings", [{"input": prompt} for prompt in prompts]
        else:
            # The bias keeps a random model from answering with a stray byte.
            more = {"n_predict": 2, "logit_bias": [[40, 100]]}
            path, bodies = "/completion", [{"prompt": prompt, **more} for prompt in prompts]
        with ThreadPoolExecutor(SLOTS) as pool:
            list(pool.map(lambda body: client.post(path, json=body).raise_for_status(), bodies))

    if pinned.task == "embed":
        send(context - 4, 4 * SLOTS)
        send(4, 16 * SLOTS)
        return
    # A prompt enters the prompt cache when another takes its slot. Short ones fill the cache cheaply; the
    # peak comes when the long ones enter it, each before older ones are dropped.
    per_token = 4 * shape.layers * shape.kv_heads * shape.head_size
    send(SHORT, PROMPT_CACHE_MIB * MIB // (per_token * SHORT) + 1)
    send(context - 4, SLOTS)
    send(8, SLOTS)


def peak(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def main(names=CASES):
    cache = Cache(cache_folder())
    program = (
        conda.tool(cache, [llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu").spec], ignore)
        / llamacpp.PROGRAM
    )
    for name in names:
        source, contexts = CASES[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            home = cache if source else Cache(folder / "cache")
            pinned = weights.pin(home, source or f"file:{save_llama(folder / 'model', **WIDE)}")
            model = lay_out(home, weights.prepare(home, pinned, ignore), folder / "weights")
            for context in contexts:
                with engine(program, model, pinned.task, context, folder) as (pid, client):
                    work(client, pinned, context)
                    took = peak(pid)
                need = need_of(Workload.of(pinned), changed(PROFILE, context=context)).total
                what = (
                    f"{name}, context {context}: {need / MIB:.0f} MiB for a peak of {took / MIB:.0f}, over by"
                )
                over = 100 * (need / took - 1)
                report(what, [over], "%", *((20,) if over >= 0 else (0,)), at_least=over < 0)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
