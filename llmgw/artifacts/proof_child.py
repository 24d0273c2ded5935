"""The process that has a new install compute."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from llmgw.artifacts import child
from llmgw.engines.registry import ENGINES
from llmgw.proto.files import OnTransfer
from llmgw.util.errors import Refused
from llmgw.util.readable import format_duration

_WIDTH, _VOCABULARY = 256, 256


def _tiny_model(path: Path) -> None:
    """A Llama of one layer with random weights. It has no tokenizer, and llama-bench needs none."""
    import gguf
    import numpy

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(256)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(_VOCABULARY)
    writer.add_tokenizer_model("none")
    random = numpy.random.default_rng(0)
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name in ["token_embd", *(f"blk.0.{each}" for each in matrices)]:
        rows = _VOCABULARY if name == "token_embd" else _WIDTH
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, (rows, _WIDTH)).astype(numpy.float16))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", numpy.ones(_WIDTH, numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _handle(request: dict[str, Any], _: OnTransfer) -> None:
    engine, prefix, uuid = request["engine"], Path(request["prefix"]), request["uuid"]
    builds = ENGINES[engine].builds
    if not os.access(prefix / builds.PROGRAM, os.X_OK):
        raise Refused(f"the packages hold no {builds.PROGRAM}; name another version in server.yaml")
    proof = builds.proof(prefix, on_gpu=bool(uuid))
    # Inside the prefix, so that what a killed proof leaves behind is cleaned up with it.
    with tempfile.TemporaryDirectory(prefix=".proof-", dir=prefix) as home:
        env = {"PATH": f"{prefix}/bin:{os.defpath}", "HOME": home, "CUDA_VISIBLE_DEVICES": uuid or ""}
        if proof.model_file:
            _tiny_model(Path(home, proof.model_file))
        try:
            ran = child.program(proof.command, Path(home), env | proof.env, request["seconds"])
        except subprocess.TimeoutExpired:
            raise Refused(f"{request['what']} did not end in {format_duration(request['seconds'])}") from None
    if ran.returncode:
        lines = ran.stdout.strip().splitlines()
        # llama-bench follows its error with pages of usage.
        said = " | ".join(([line for line in lines if "error" in line.lower()] or lines)[-4:])[-1000:]
        raise Refused(f"{request['what']} failed with exit code {ran.returncode}: {said}")


if __name__ == "__main__":
    child.serve(_handle)
