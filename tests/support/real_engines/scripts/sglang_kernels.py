"""Runs in SGLang's Python: the kernels that its server would choose on a GPU that is not there."""

import contextlib
from unittest import mock

import torch
from sglang.srt.arg_groups.overrides import resolved_view
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.runtime_context import override_platform
from sglang.srt.server_args import prepare_server_args

CHOICES = (
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("dsa_prefill_backend", "dsa_decode_backend", "dsv4_attn_backend", "linear_attn_backend"),
    *("moe_runner_backend", "fp8_gemm_runner_backend", "fp4_gemm_runner_backend", "mm_attention_backend"),
)


@contextlib.contextmanager
def pretend(capability):
    major, minor = map(int, capability.split("."))
    facts = {"is_cuda": True, "is_blackwell": True, "has_flashinfer": True, "has_amx": False}
    facts |= {"is_sm100": major == 10, "is_sm100_or_sm110": major == 10, "is_sm120": major == 12}
    with (
        override_platform(**facts, device_sm=major * 10 + minor, device_capability=(major, minor)),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(major, minor)),
        mock.patch("sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=180_000),
    ):
        yield


def chosen(case):
    with pretend(case["capability"]):
        arguments = prepare_server_args(["--device", "cuda", "--model-path", case["folder"], *case["args"]])
        arguments.resolve_once()
        return {name: getattr(resolved_view(arguments), name) for name in CHOICES}


def answer(cases):
    QUANTIZATION_METHODS["mxfp4"] = Mxfp4Config  # Left out where it finds no device as it is imported.
    answers = []
    for case in cases:
        try:
            answers.append(chosen(case))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - whatever it raises, the engine would not start
            answers.append({"error": f"{type(error).__name__}: {error}"})
    return answers
