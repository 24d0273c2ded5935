"""The figures of today's popular models that bear on memory, under the names that their config.json uses."""

from tests.engines.shapes import LLAMA_8B, LLAMA_70B, config

FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}}
INT4 = {"quantization_config": {"quant_method": "compressed-tensors", "group_size": 32}}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
SEES = {"vision_config": {"hidden_size": 1152}}


def model(family, context, *figures, head=128, **more):
    """The figures are the layers, hidden size, heads, KV heads, feed-forward width and vocabulary."""
    return config(*figures, model_type=family, max_position_embeddings=context, head_dim=head, **more)


def experts(count, used, width, *, shared=0, dense_layers=0):
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": width,
        "n_shared_experts": shared,
        "first_k_dense_replace": dense_layers,
    }


def latent(query, key=128, value=128):
    names = ("kv_lora_rank", "qk_rope_head_dim", "q_lora_rank", "qk_nope_head_dim", "v_head_dim")
    return dict(zip(names, (512, 64, query, key, value), strict=True))


def sliding(window, layers, full):
    return {
        "sliding_window": window,
        "layer_types": ["sliding_attention"] * layers + ["full_attention"] * full,
    }


def index(heads):
    return {"index_head_dim": 128, "index_n_heads": heads}


def qwen35(family, *figures, value_heads):
    linear = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16}
    text = model(family, 262144, *figures, 248320, head=256, full_attention_interval=4, **linear)
    return text | {"linear_num_value_heads": value_heads} | SEES


def gemma4(layers, *figures, global_heads):
    text = model("gemma4", 262144, layers, *figures, 262144, head=256, global_head_dim=512)
    kinds = sliding(1024, layers * 5 // 6, layers // 6)
    return text | {"num_global_key_value_heads": global_heads} | kinds | SEES


def nemotron(mamba, attention, sparse, hidden, heads, width, *, mamba_heads):
    text = model("nemotron_h", 262144, mamba + attention + sparse, hidden, heads, 2, width, 131072)
    return text | {
        "hybrid_override_pattern": "M" * mamba + "*" * attention + "E" * sparse,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
    }


def deepseek_v4(hidden, heads, ratios, *, query, groups):
    text = model("deepseek_v4", 2**20, len(ratios), hidden, heads, 1, None, 129280, head=512, **index(64))
    attention = {"q_lora_rank": query, "o_lora_rank": 1024, "o_groups": groups, "qk_rope_head_dim": 64}
    return text | attention | {"compress_ratios": ratios} | FP8


def gpt_oss(layers, count):
    text = model("gpt_oss", 131072, layers, 2880, 64, 8, 2880, 201088, head=64)
    return text | sliding(128, layers // 2, layers // 2) | experts(count, 4, 2880) | MXFP4


_QWEN3_235B = model("qwen3_moe", 40960, 94, 4096, 64, 4, 12288, 151936) | experts(128, 8, 1536)
_QWEN3_32B = model("qwen3", 40960, 64, 5120, 64, 8, 25600, 151936)
_GEMMA4_31B = gemma4(60, 5376, 32, 16, 21504, global_heads=4)
_DEEPSEEK = model("deepseek_v3", 163840, 61, 7168, 128, 128, 18432, 129280, head=None, **latent(1536))
_DEEPSEEK |= experts(256, 8, 2048, shared=1, dense_layers=3)
_KIMI = model("kimi_k2", 131072, 61, 7168, 64, 64, 18432, 163840, head=None, **latent(1536))
_KIMI |= experts(384, 8, 2048, shared=1, dense_layers=1)
_KIMI_25 = _KIMI | SEES | {"model_type": "kimi_k25", "max_position_embeddings": 262144}
_GLM = model("glm_moe_dsa", 202752, 78, 6144, 64, 64, 12288, 154880, head=64, **latent(2048, 192, 256))
_GLM |= experts(256, 8, 2048, shared=1, dense_layers=3) | index(32) | FP8
_STEP = model("step3p7", 65536, 45, 4096, 64, 8, 11264, 128896, **sliding(512, 33, 12))
_STEP |= experts(288, 8, 1280, shared=1, dense_layers=3)

MODELS = {
    "Llama-3.1-8B": LLAMA_8B | {"model_type": "llama"},
    "Llama-3.3-70B-FP8": LLAMA_70B | {"model_type": "llama"},
    "Llama-4-Scout": model(
        "llama4_text", 10 * 2**20, 48, 5120, 40, 8, 8192, 202048, attention_chunk_size=8192
    )
    | experts(16, 1, 8192),
    "gemma-4-26B-A4B": gemma4(30, 2816, 16, 8, 2112, global_heads=2) | experts(128, 8, 704),
    "gemma-4-31B": _GEMMA4_31B,
    "gemma-4-31B-NVFP4": _GEMMA4_31B | NVFP4,
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "Qwen3-32B": _QWEN3_32B,
    "Qwen3-32B-FP8": _QWEN3_32B | FP8,
    "Qwen3-235B-A22B": _QWEN3_235B,
    "Qwen3-235B-A22B-FP8": _QWEN3_235B | FP8,
    "Qwen3-VL-235B-A22B": _QWEN3_235B | SEES | {"max_position_embeddings": 262144},
    "Qwen3-Coder-480B": model("qwen3_moe", 262144, 62, 6144, 96, 8, 8192, 151936) | experts(160, 8, 2560),
    "Qwen3.5-27B": qwen35("qwen3_5", 64, 5120, 24, 4, 17408, value_heads=48),
    "Qwen3.5-35B-A3B": qwen35("qwen3_5_moe", 40, 2048, 16, 2, None, value_heads=32)
    | experts(256, 8, 512, shared=1),
    "Qwen3.5-122B-A10B": qwen35("qwen3_5_moe", 48, 3072, 32, 2, None, value_heads=64)
    | experts(256, 8, 1024, shared=1),
    "Qwen3.5-397B-A17B": qwen35("qwen3_5_moe", 60, 4096, 32, 2, None, value_heads=64)
    | experts(512, 10, 1024, shared=1),
    "MiniMax-M2.5": model("minimax_m2", 196608, 62, 3072, 48, 8, 1536, 200064) | experts(256, 8, 1536) | FP8,
    "MiniMax-M3": model("minimax_m3", 2**20, 60, 6144, 64, 4, 3072, 200064)
    | experts(128, 4, 3072, shared=1, dense_layers=3)
    | {"sparse_attention_config": {"sparse_index_dim": 128}},
    "MiMo-V2-Flash": model("mimo_v2_flash", 262144, 48, 4096, 64, 4, 16384, 152576, head=192, v_head_dim=128)
    | {"sliding_window": 128, "hybrid_layer_pattern": [1] * 39 + [0] * 9, "swa_num_key_value_heads": 8}
    | experts(256, 8, 2048)
    | FP8,
    "Step-3.7-Flash": _STEP,
    "Step-3.7-Flash-FP8": _STEP | FP8,
    "Nemotron-3-Nano": nemotron(23, 6, 23, 2688, 32, 1856, mamba_heads=64) | experts(128, 6, 1856, shared=2),
    "Nemotron-3-Super": nemotron(40, 8, 40, 4096, 32, 2688, mamba_heads=128)
    | experts(512, 22, 2688, shared=2)
    | {"moe_latent_size": 1024},
    "DeepSeek-V3": _DEEPSEEK | FP8,
    "DeepSeek-V3.1-NVFP4": _DEEPSEEK | NVFP4,
    "DeepSeek-V3.2": _DEEPSEEK | FP8 | index(64),
    "DeepSeek-V4-Flash": deepseek_v4(4096, 64, [0] * 2 + [4] * 21 + [128] * 20, query=1024, groups=8)
    | experts(256, 6, 2048, shared=1),
    "DeepSeek-V4-Pro": deepseek_v4(7168, 128, [4] * 30 + [128] * 31, query=1536, groups=16)
    | experts(384, 6, 3072, shared=1),
    "GLM-5-FP8": _GLM,
    "GLM-5.2-FP8": _GLM | {"max_position_embeddings": 2**20},
    "Kimi-K2": _KIMI | FP8,
    "Kimi-K2.5": _KIMI_25 | INT4,
    "Kimi-K2.6-NVFP4": _KIMI_25 | NVFP4,
    "Kimi-K3": model("kimi_k3", 2**20, 93, 7168, 96, 96, 33792, 163840, head=None, **latent(1536))
    | experts(896, 16, 3072, shared=2, dense_layers=1)
    | {"linear_attn_config": {"kda_layers": list(range(1, 70)), "head_dim": 128, "num_heads": 96}}
    | {"routed_expert_hidden_size": 3584}
    | INT4
    | SEES,
}
