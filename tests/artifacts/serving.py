"""Runs real llama.cpp on one file, outside llmgw."""

import json
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx
import numpy as np
from tokenizers import Tokenizer

from llmgw.artifacts import conda, weights
from llmgw.artifacts.cache import Cache
from tests.artifacts import reference
from tests.artifacts.models import ignore
from tests.support.places import cache_folder
from tests.support.waiting import until

SCRIPTS = [
    "서버실의 온도가 너무 높습니다.",
    "सर्वर कक्ष का तापमान बहुत अधिक है।",
    "ห้องเซิร์ฟเวอร์ร้อนเกินไป",
    "غُرْفَةُ الخَوَادِمِ حَارَّةٌ جِدًّا",
    "Phòng máy chủ quá nóng, cần được làm mát.",
    "サーバーがダウンしたので、バックアップをどうぞ。",
    "சேவையக அறை மிகவும் சூடாக உள்ளது, সার্ভার কক্ষ খুব গরম",
    "Cafe\u0301 nai\u0308ve A\u030angstro\u0308m Z\u0351\u036ba\u0334lgo",
    "İstanbul ΟΔΟΣ Straße \ufb01n \uff21\uff22 \u2460",
    "\U0001f469\u200d\U0001f4bb works \u2764\ufe0f \U0001f1f0\U0001f1f7 \u2581x ##ing",
    "a\x00b\x07c\x0bd\x85e\xa0f\xadg\u200bh\u2028i\ufeffj\ufffdk\ue000l",
    "a " + "ab" * 50 + " " + "ab" * 51 + " word",
]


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


def originals(cache, source, folder):
    for file in weights.pin(cache, source).files:
        (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
        (folder / file.name).symlink_to(cache.path(file.sha256))
    return folder


def encoder(folder):
    definition = json.loads((folder / "tokenizer.json").read_text()) | {"padding": None, "truncation": None}
    compiled = Tokenizer.from_str(json.dumps(definition)).compile()
    return lambda text: list(compiled.encode(text).ids)


def cosine(a, b):
    return float(np.dot(a, b) / np.linalg.norm(a) / np.linalg.norm(b))
