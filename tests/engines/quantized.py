"""Made-up checkpoints, one for each way in which the engines choose kernels."""

import json
from dataclasses import dataclass, field

from llmgw.artifacts.shape import shape_of
from llmgw.proto.weights import SourceFile, Weights

DENSE = {
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
EXPERTS = {"num_experts_per_tok": 8, "moe_intermediate_size": 1536}
LATENT = EXPERTS | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
GLM_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
INDEX = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
SPARSE = LATENT | INDEX
DEEPSEEK_V4 = EXPERTS | INDEX | {"sliding_window": 128, "head_dim": 512, "compress_ratios": [0, 4, 128, 4]}

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "type": "int", "symmetric": True}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


@dataclass
class Checkpoint:
    architecture: str
    model_type: str
    settings: dict = field(default_factory=dict)
    quantization: dict | None = None
    experts: tuple = ()
    """Each kind of expert that a checkpoint with this config.json may hold."""
    activation: str = "silu"
    beside: dict | None = None
    """Its hf_quant_config.json."""

    @property
    def config(self):
        config = DENSE | self.settings | {"architectures": [self.architecture], "model_type": self.model_type}
        return config | {"quantization_config": self.quantization} if self.quantization else config

    @property
    def weights(self):
        return Weights(
            source="hf:any/name",
            format="safetensors",
            files=[SourceFile(name="hf_quant_config.json", size=1)] if self.beside else [],
            classes=[self.architecture],
            shape=shape_of(self.config),
        )

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.beside:
            (folder / "hf_quant_config.json").write_text(json.dumps(self.beside))
        return str(folder)


QWEN = ("Qwen3MoeForCausalLM", "qwen3_moe", EXPERTS)
DEEPSEEK = ("DeepseekV3ForCausalLM", "deepseek_v3", LATENT)
ANY_OF_NVIDIA = ("nvfp4", "nvfp4-weights", "fp8-tensor")

CHECKPOINTS = {
    "dense": Checkpoint("Qwen3ForCausalLM", "qwen3"),
    "bf16": Checkpoint(*QWEN, None, ("bf16",)),
    "fp8": Checkpoint(*QWEN, FP8, ("fp8-block", "fp8-tensor", "bf16")),
    "nvfp4": Checkpoint(*QWEN, modelopt("NVFP4"), ("nvfp4",)),
    "mixed": Checkpoint(*QWEN, modelopt("MIXED_PRECISION"), ANY_OF_NVIDIA),
    "modelopt": Checkpoint(*QWEN, None, ANY_OF_NVIDIA, beside={"quantization": {"quant_algo": "NVFP4"}}),
    "mxfp8": Checkpoint(*QWEN, {"quant_method": "mxfp8"}, ("mxfp8",)),
    "gpt-oss": Checkpoint(
        "GptOssForCausalLM", "gpt_oss", EXPERTS, {"quant_method": "mxfp4"}, ("mxfp4-gpt-oss",), "swigluoai"
    ),
    "nemotron": Checkpoint(
        "NemotronHForCausalLM",
        "nemotron_h",
        EXPERTS | {"hybrid_override_pattern": "ME*E"},
        None,
        ("bf16",),
        "relu2_no_mul",
    ),
    "latent": Checkpoint(*DEEPSEEK, FP8, ("fp8-block",)),
    "compressed": Checkpoint(*DEEPSEEK, COMPRESSED, ("int4", "nvfp4", "fp8-channel", "fp8-block", "mxfp4")),
    "glm-flash": Checkpoint("Glm4MoeLiteForCausalLM", "glm4_moe_lite", LATENT | GLM_HEADS, None, ("bf16",)),
    "sparse": Checkpoint("DeepseekV32ForCausalLM", "deepseek_v32", SPARSE, FP8, ("fp8-block",)),
    "glm-sparse": Checkpoint("GlmMoeDsaForCausalLM", "glm_moe_dsa", SPARSE | GLM_HEADS, None, ("bf16",)),
    "deepseek-v4": Checkpoint(
        "DeepseekV4ForCausalLM", "deepseek_v4", DEEPSEEK_V4, FP8, ("mxfp4", "fp8-block")
    ),
}
