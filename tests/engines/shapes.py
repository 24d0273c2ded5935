"""The figures in well-known models' config.json, and fleets to run them on."""

from llmgw.artifacts.shape import shape_of
from llmgw.engines.node_kinds import Hardware, NodeKind
from llmgw.engines.profiles import profiles_of
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights

GIB = 2**30


def config(layers, hidden, heads, kv_heads, inner, vocabulary, **more):
    return {
        "model_type": "any",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": 131072,
        **more,
    }


SMOLLM2_135M = config(30, 576, 9, 3, 1536, 49152)
LLAMA_8B = config(32, 4096, 32, 8, 14336, 128256)
LLAMA_70B = config(80, 8192, 64, 8, 28672, 128256)
LLAMA_405B = config(126, 16384, 128, 8, 53248, 128256)
QWEN_72B = config(80, 8192, 64, 8, 29568, 152064)
QWEN3_30B_A3B = config(
    48, 2048, 32, 4, 6144, 151936, head_dim=128, moe_intermediate_size=768, num_experts_per_tok=8
)
DEEPSEEK_V3 = config(61, 7168, 128, 128, 18432, 129280, kv_lora_rank=512, qk_rope_head_dim=64, v_head_dim=128)
QWEN35_9B = config(32, 4096, 16, 4, 12288, 248320, head_dim=256, full_attention_interval=4) | {
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_conv_kernel_dim": 4,
}

H100 = NodeKind("h100", 81559 * 2**20, 8)
H200 = NodeKind("h200", 143771 * 2**20, 8)
B200 = NodeKind("b200", 183359 * 2**20, 8)
L4 = NodeKind("l4", 23034 * 2**20, 4)


def checkpoint(settings, gigabytes, *, convertible=False, source="hf:org/model"):
    size = int(gigabytes * 10**9)
    return Weights(
        source=source,
        format="safetensors",
        shape=shape_of(settings),
        checkpoint_size=size,
        served_size=size if convertible else None,
        unconvertible=None if convertible else "cannot convert it",
    )


def quantised(settings, gigabytes):
    size = int(gigabytes * 10**9)
    return Weights(source="hf:org/model", format="gguf", shape=shape_of(settings), served_size=size)


def spec_with(**settings):
    return ModelSpec(name="m", source="hf:org/model", **settings)


def alone(kind, gpus=1):
    """A fleet of one node."""
    return kind._replace(per_node=gpus, connected=1)


def profiles(weights, *kinds, hosts=(), **settings):
    """`hosts` are in GiB, and `settings` are the model's."""
    return profiles_of(spec_with(**settings), weights, Hardware(kinds, tuple(size * GIB for size in hosts)))
