"""The Llama family."""

import math
from typing import Any

from gguf import GGUFWriter, RopeScalingType

from llmgw.artifacts.convert.recipe import Recipe, UnsupportedSetting, WantedTensor, amount, count, require
from llmgw.artifacts.convert.tokenizer import add_byte_level
from llmgw.artifacts.tree import Tree
from llmgw.proto.weights import Shape
from llmgw.util.errors import BadInput

_ROPE_KEYS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


def describe(writer: GGUFWriter, tree: Tree, config: dict[str, Any]) -> Recipe:
    require(config, "architectures", ["LlamaForCausalLM"])
    require(config, "hidden_act", "silu")
    require(config, "partial_rotary_factor", 1)
    require(config, "sliding_window")
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        require(config, key, False)
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    shape = Shape(
        architecture="llama",
        layers=count(config, "num_hidden_layers", limit=512),
        hidden_size=hidden,
        heads=heads,
        kv_heads=count(config, "num_key_value_heads", heads),
        head_size=count(config, "head_dim", hidden // heads, limit=4096),
        vocabulary=count(config, "vocab_size", limit=2**21),
        max_context=count(config, "max_position_embeddings", 2048),
    )
    if heads % shape.kv_heads or shape.head_size % 2:
        raise BadInput("config.json needs an even head_dim, and key-value heads that divide the heads")
    inner = count(config, "intermediate_size")
    writer.add_feed_forward_length(inner)
    writer.add_layer_norm_rms_eps(amount(config, "rms_norm_eps", 1e-6))
    computed = _add_rope(writer, config, shape.head_size)
    add_byte_level(writer, tree, config, shape.vocabulary)

    table, head = (shape.vocabulary, hidden), shape.head_size
    tensors = {
        "model.embed_tokens.weight": WantedTensor("token_embd.weight", table),
        "model.norm.weight": WantedTensor("output_norm.weight", (hidden,)),
    }
    # With no output tensor, llama.cpp uses the embeddings.
    if not config.get("tie_word_embeddings"):
        tensors["lm_head.weight"] = WantedTensor("output.weight", table)
    block = {
        "input_layernorm": WantedTensor("attn_norm", (hidden,)),
        "self_attn.q_proj": WantedTensor("attn_q", (heads * head, hidden), head),
        "self_attn.k_proj": WantedTensor("attn_k", (shape.kv_heads * head, hidden), head),
        "self_attn.v_proj": WantedTensor("attn_v", (shape.kv_heads * head, hidden)),
        "self_attn.o_proj": WantedTensor("attn_output", (hidden, heads * head)),
        "post_attention_layernorm": WantedTensor("ffn_norm", (hidden,)),
        "mlp.gate_proj": WantedTensor("ffn_gate", (inner, hidden)),
        "mlp.up_proj": WantedTensor("ffn_up", (inner, hidden)),
        "mlp.down_proj": WantedTensor("ffn_down", (hidden, inner)),
    }
    for layer in range(shape.layers):
        for part, wanted in block.items():
            name = f"blk.{layer}.{wanted.name}.weight"
            tensors[f"model.layers.{layer}.{part}.weight"] = wanted._replace(name=name)
    return Recipe(shape, tensors, r"lm_head\.weight|.*\.rotary_emb\.inv_freq", computed)


def _add_rope(writer: GGUFWriter, config: dict[str, Any], head_size: int) -> dict[str, list[float]]:
    # Transformers 5 moved both rope_theta and rope_scaling into rope_parameters.
    rope = (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in _ROPE_KEYS:
        raise UnsupportedSetting("the RoPE scaling", kind, "none, linear and llama3")
    for key in sorted(rope.keys() - _ROPE_KEYS[kind] - {"rope_type", "type", "rope_theta"}):
        if rope[key] is not None and (key, rope[key]) != ("partial_rotary_factor", 1):
            raise UnsupportedSetting("the RoPE setting", key, f"{kind} RoPE without it")
    theta = amount(rope, "rope_theta", amount(config, "rope_theta", 10_000))
    writer.add_rope_freq_base(theta)
    writer.add_rope_dimension_count(head_size)
    if kind == "linear":
        writer.add_rope_scaling_type(RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(amount(rope, "factor"))
    if kind != "llama3":
        return {}
    factor, low, high = (amount(rope, key) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise BadInput("config.json needs high_freq_factor to be above low_freq_factor")
    # llama.cpp divides each frequency by these. Pairs that turn often within the trained context keep
    # their speed, those that turn seldom are slowed by `factor`, and those between get a blend.
    divisors = []
    for pair in range(0, head_size, 2):
        turns = count(rope, "original_max_position_embeddings") / (math.tau * theta ** (pair / head_size))
        kept = min(max((turns - low) / (high - low), 0), 1)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return {"rope_freqs.weight": divisors}
