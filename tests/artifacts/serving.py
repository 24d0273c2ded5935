"""Runs real llama.cpp on one file, outside llmgw."""

import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from tests.artifacts import reference
from tests.artifacts.models import ignore
from tests.support.places import cache_folder
from tests.support.waiting import until


@contextmanager
def llama_server(model, *flags):
    """Gives a function that posts to a path, and returns the answer."""
    program = conda.tool(Cache(cache_folder()), ["llama.cpp 9222 cpu*"], ignore) / "bin/llama-server"
    # Not under tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as short:
        socket = f"{short}/engine.sock"
        command = [program, "-m", model, "--host", socket, "-c", "512", "-np", "1"]
        engine = subprocess.Popen([*command, "-t", "1", "--no-warmup", "--fit", "off", *flags])
        try:
            transport = httpx.HTTPTransport(uds=socket)
            with httpx.Client(transport=transport, base_url="http://engine", timeout=120) as client:

                def ready():
                    assert engine.poll() is None, "llama-server exited"
                    with suppress(httpx.TransportError):
                        return client.get("/health").is_success

                until(ready, "llama-server")
                yield lambda path, **body: client.post(path, json=body).raise_for_status().json()
        finally:
            engine.kill()
            engine.wait()


def logprob_error(ask, config, tensors, ids):
    # The probabilities are those before the bias. It keeps a random model from answering with a stray byte.
    answer = ask(
        "/completion", prompt=ids, n_predict=1, n_probs=20, logit_bias=[[40, 100]], cache_prompt=False
    )
    top = answer["completion_probabilities"][0]["top_logprobs"]
    assert len(top) == 20
    expected = reference.next_token_logprobs(config, tensors, ids)
    return max(abs(each["logprob"] - expected[each["id"]]) for each in top)
