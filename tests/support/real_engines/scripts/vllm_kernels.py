"""Runs in vLLM's Python: the kernels that it would choose on a GPU that is not there.

The choosing is vLLM's own. Its compiled libraries, which need a driver, are replaced and said to support everything.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

for library in (
    *("_C_stable_libtorch", "_moe_C_stable_libtorch", "_flashmla_C", "_flashmla_extension_C"),
    *("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"),
):
    sys.modules[f"vllm.{library}"] = MagicMock()

GPU = SimpleNamespace(capability=(10, 0))


def pretend():
    """Must run before anything else of vLLM's is imported."""
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        @classmethod
        def get_device_capability(cls, device_id=0):
            return vllm.platforms.interface.DeviceCapability(*GPU.capability)

        @classmethod
        def get_device_name(cls, device_id=0):
            return "made up"

        @classmethod
        def num_compute_units(cls, device_id=0):
            return 148

    torch.cuda.get_device_capability = lambda *_: GPU.capability
    vllm.platforms._current_platform = Platform()

    from vllm import _custom_ops
    from vllm.utils import deep_gemm, flashinfer

    for name in dir(_custom_ops):
        if "support" in name:
            setattr(_custom_ops, name, lambda *_: True)
    # An install has the compilers that these look for.
    flashinfer.has_flashinfer = deep_gemm.has_deep_gemm = lambda: True
    with patch.object(torch, "empty", lambda *_, **__: torch.zeros(0)):
        importlib.import_module(
            "vllm.v1.attention.backends.mla.cutlass_mla"
        )  # It takes GPU memory as it is imported.
    return vllm.platforms.current_platform


def experts(case, backend):
    from compressed_tensors.quantization import QuantizationArgs
    from vllm.model_executor.layers.fused_moe import config as moe
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, mxfp8, nvfp4, unquantized
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    int4 = QuantizationArgs(num_bits=4, group_size=32, strategy="group")
    choosers = {
        "bf16": (unquantized.select_unquantized_moe_backend,),
        "fp8-block": (fp8.select_fp8_moe_backend, keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym),
        "fp8-tensor": (fp8.select_fp8_moe_backend, keys.kFp8StaticTensorSym, keys.kFp8StaticTensorSym),
        "fp8-channel": (
            fp8.select_fp8_moe_backend,
            keys.kFp8StaticChannelSym,
            keys.kFp8DynamicTokenSym,
            True,
        ),
        "nvfp4": (nvfp4.select_nvfp4_moe_backend, keys.kNvfp4Static, keys.kNvfp4Dynamic),
        "nvfp4-weights": (nvfp4.select_nvfp4_moe_backend, keys.kNvfp4Static, None),
        "mxfp4-gpt-oss": (mxfp4.select_mxfp4_moe_backend,),
        "mxfp4": (mxfp4.select_deepseek_v4_mxfp4_moe_backend,),
        "mxfp8": (mxfp8.select_mxfp8_moe_backend,),
        "int4": (int_wna16.select_wna16_moe_backend, keys.kInt4Static32, int4, False, False),
    }
    config = moe.FusedMoEConfig(
        num_experts=128,
        num_local_experts=128,
        num_logical_experts=128,
        experts_per_token=8,
        hidden_dim=4096,
        intermediate_size=1536,
        activation=MoEActivation(case["activation"]),
        device="cuda",
        routing_method=moe.RoutingMethodType.Renormalize,
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=backend,
    )
    return [choosers[kind][0](config, *choosers[kind][1:])[0].name for kind in case["experts"]]


def attention(platform, case, backend):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    layer = AttentionSelectorConfig(dtype=torch.bfloat16, block_size=None, **case["attention"])
    return platform.get_attn_backend_cls(backend, layer, num_heads=16).rpartition(".")[2]


def chosen(platform, parser, case):
    import vllm.config
    from vllm.config import AttentionConfig, ParallelConfig
    from vllm.v1.attention.backends.mla.prefill.selector import get_mla_prefill_backend

    given = parser.parse_args(case["args"])
    config = MagicMock(attention_config=given.attention_config, speculative_config=None)
    config.parallel_config = ParallelConfig()
    config.model_config.quantization_config = None
    config.model_config.dtype = torch.bfloat16
    config.model_config.hf_text_config = SimpleNamespace(**case["config"])
    vllm.config.vllm._current_vllm_config = config
    names = experts(case, given.moe_backend or "auto")
    if case["attention"]:
        names.append(attention(platform, case, AttentionConfig(backend=given.attention_backend).backend))
    if case["attention"].get("use_mla"):
        names.append(get_mla_prefill_backend(config).__name__)
    return names


def answer(question):
    GPU.capability = tuple(map(int, question["capability"].split(".")))
    platform = pretend()

    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    return [chosen(platform, parser, case) for case in question["cases"]]
