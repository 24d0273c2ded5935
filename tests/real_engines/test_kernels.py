"""The real engines choose their kernels for a GPU that is made up. No kernel runs."""

import re

import pytest

from llmgw.engines.sglang import kernels as sglang
from llmgw.engines.vllm import kernels as vllm
from llmgw.proto.models import Profile
from tests.engines.quantized import CHECKPOINTS
from tests.support.real_engines.arguments import SCRIPTS
from tests.support.real_engines.cpu import run_script

VLLM_DOWNLOADS = re.compile("TRTLLM|CUTEDSL|^FlashInferMLA(Sparse(TRTLLM)?)?Backend$", re.IGNORECASE)
SGLANG_DOWNLOADS = re.compile("trtllm|flashinfer_mxfp4|flashinfer_cutedsl|cutedsl_mla|flashinfer_cudnn")


def vllm_case(checkpoint, cache, args):
    settings = checkpoint.settings
    attention = {"head_size": 128, "kv_cache_dtype": cache, "has_sink": checkpoint.model_type == "gpt_oss"}
    if "kv_lora_rank" in settings:
        attention |= {"head_size": 576, "use_mla": True, "use_sparse": "index_topk" in settings}
    return {
        "args": args,
        "config": checkpoint.config,
        "experts": checkpoint.experts,
        "activation": checkpoint.activation,
        "attention": {} if checkpoint.model_type == "deepseek_v4" else attention,
    }


@pytest.mark.vllm
@pytest.mark.parametrize("capability", ["10.0", "12.0"])
@pytest.mark.long
def test_vllm_chooses_no_kernel_that_it_would_download(capability):
    cases = {}
    for name, checkpoint in CHECKPOINTS.items():
        args = vllm.offline_args(checkpoint.weights, Profile(engine="vllm"), capability)
        cases[name, "alone"] = vllm_case(checkpoint, "auto", [])
        # NVIDIA's checkpoints ask for a KV cache in FP8.
        cases |= {(name, cache): vllm_case(checkpoint, cache, args) for cache in ("auto", "fp8")}
    question = {"capability": capability, "cases": list(cases.values())}
    chosen = dict(zip(cases, run_script("vllm", SCRIPTS / "vllm_kernels.py", question), strict=True))
    downloading = {case for case, names in chosen.items() if any(map(VLLM_DOWNLOADS.search, names))}
    with_experts = {(name, "alone") for name, checkpoint in CHECKPOINTS.items() if checkpoint.experts}
    assert downloading == (with_experts if capability == "10.0" else set()), chosen


@pytest.mark.sglang
def test_sglang_chooses_no_kernel_that_it_would_download(tmp_path):
    cases = {}
    for name, checkpoint in CHECKPOINTS.items():
        folder = checkpoint.write(tmp_path / name)
        cases[name, "alone"] = {"folder": folder, "capability": "10.0", "args": []}
        for capability in ("10.0", "10.3"):
            args = sglang.offline_args(checkpoint.weights, Profile(engine="sglang"), capability)
            cases[name, capability] = {"folder": folder, "capability": capability, "args": args}
    answers = run_script("sglang", SCRIPTS / "sglang_kernels.py", list(cases.values()))
    chosen = dict(zip(cases, answers, strict=True))
    assert {case: choice for case, choice in chosen.items() if "error" in choice} == {}
    downloading = {case for case, choice in chosen.items() if SGLANG_DOWNLOADS.search(str(choice))}
    # With latent attention FlashInfer chooses again for each batch, among kernels that it would download.
    latent = [case for case in cases if "kv_lora_rank" in CHECKPOINTS[case[0]].settings]
    downloading |= {case for case in latent if chosen[case]["attention_backend"] == "flashinfer"}
    assert downloading == {(name, "alone") for name in CHECKPOINTS}, chosen
