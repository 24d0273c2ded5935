"""Reads the figures that decide a model's memory from its settings, whatever its architecture."""

import math
from typing import Any

from llmgw.artifacts import mistral
from llmgw.artifacts.shape_layers import Figures, Kind, layer_kinds, recurrent_layer
from llmgw.artifacts.tree import Tree
from llmgw.proto.weights import Shape

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_ENCODERS = ("vision_config", "audio_config", "vision_encoder", "visual", "multimodal", "audio_processor")
_LENGTHS = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")
_OTHER_LENGTHS = ("max_target_positions", "max_sequence_length", "max_seq_length", "seq_len")
_GEMMA_3 = {
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
"""Its checkpoints leave out whatever equals Transformers' default."""


def shape_of(config: dict[str, Any], input_limit: int = 0) -> Shape | None:
    """Takes config.json or Mistral's params.json, and what `input_limit_of` found in the files beside it.

    None when the settings use names that llmgw does not know. What is unsure is counted as the larger.
    """
    nests = [config]
    for name in _NESTS:
        if isinstance(nests[-1].get(name), dict):
            nests.append(nests[-1][name])
    in_mistral_format = "dim" in config and "n_kv_heads" in config
    text = Figures(_from_mistral(config) if in_mistral_format else nests[-1])
    if text.get("model_type") == "gemma3_text":
        text = Figures(_GEMMA_3 | text)
    kinds = layer_kinds(text)
    hidden = text.first("hidden_size", "n_embd", "d_model", "dim")
    heads = text.first("num_attention_heads", "n_head", "n_heads")
    if not (kinds and hidden and (heads or text.first("state_size"))):
        return None
    architecture = str(config.get("model_type") or ("mistral" if in_mistral_format else "unknown"))
    quantization = _quantization(config, text)
    shape = Shape(
        architecture=architecture if architecture.isprintable() and len(architecture) < 80 else "unknown",
        layers=len(kinds),
        hidden_size=hidden,
        heads=heads,
        vocabulary=text.first("vocab_size", "padded_vocab_size") or Figures(config).first("vocab_size"),
        feed_forward=text.first("intermediate_size", "n_inner", "ffn_hidden_size", "hidden_dim")
        or 4 * hidden,
        expert_width=text.first("moe_intermediate_size", "expert_hidden_dim"),
        experts_used=text.first(
            "num_experts_per_tok",
            "num_experts_per_token",
            "experts_per_token",
            "moe_topk",
            "moe_top_k",
            "top_k_experts",
        ),
        causal="bert" not in architecture and architecture != "mpnet",
        quantization=_method(quantization),
        block_size=_block_size(quantization),
        draft_layers=text.first("num_mtp_modules", "num_nextn_predict_layers", "mtp_num_hidden_layers"),
        encoder=any(nest.get(name) for nest in nests for name in _ENCODERS),
        **_contexts(Figures(config), text, input_limit),
        **_attention(text, kinds, hidden, heads),
    )
    return shape.model_copy(update=_weights(shape, text, kinds))


def input_limit_of(tree: Tree, config: dict[str, Any]) -> int:
    """The longest input that files beside config.json allow, and 0 if they set none. vLLM refuses a longer context."""
    limits = [Figures(tree.json("sentence_bert_config.json", optional=True)).first("max_seq_length")]
    if config.get("position_embedding_type") == "absolute":
        limits.append(Figures(tree.json("tokenizer_config.json", optional=True)).first("model_max_length"))
    return min(filter(None, limits), default=0)


def _from_mistral(params: dict[str, Any]) -> dict[str, Any]:
    """Its experts are in a table of their own, and its window may be a list that repeats over the layers."""
    experts = params.get("moe")
    settings = params | (experts if isinstance(experts, dict) else {})
    settings["max_position_embeddings"] = params.get("max_position_embeddings") or mistral.DEFAULT_CONTEXT
    windows, layers = params.get("sliding_window"), min(Figures(params).first("n_layers"), 4096)
    if isinstance(windows, list) and windows:
        kinds = ["sliding_attention" if window else "full_attention" for window in windows]
        settings["layer_types"] = kinds * (layers // len(kinds))
    return settings


def _contexts(config: Figures, text: Figures, input_limit: int) -> dict[str, Any]:
    """Where settings give several lengths, the engines differ in which they read, and all accept the least."""
    trained = text.first(*_LENGTHS) or config.first(*_LENGTHS) or 2048
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        trained = max(trained - 2, 1)  # Their positions start after the padding token's.
    lengths = [text.first(key) for key in (*_LENGTHS, *_OTHER_LENGTHS, "max_trained_positions")]
    accepted = min(filter(None, [trained, input_limit, *lengths]))
    longest = trained
    rope = text.table("rope_scaling", "rope_parameters")
    factor = rope.get("factor")
    is_yarn = (rope.get("rope_type") or rope.get("type")) == "yarn"
    if is_yarn and isinstance(factor, int | float) and 1 < factor < 2**10:
        # The engines take it for granted that the length above includes this factor.
        longest = max(trained, int(rope.first("original_max_position_embeddings") * factor))
    return {"max_context": longest, "accepted_context": accepted if accepted < longest else 0}


def _attention(text: Figures, kinds: list[Kind], hidden: int, heads: int) -> dict[str, Any]:
    """The fields that say what the layers keep of a request."""
    head = text.first("head_dim", "attention_head_dim", "kv_channels") or (hidden // heads if heads else 0)
    kv_heads = text.first(
        "num_key_value_heads", "n_kv_heads", "multi_query_group_num", "num_attention_groups"
    )
    kv_heads = kv_heads or _grouped_heads(text, heads)
    window = text.first("sliding_window", "attention_chunk_size") if "sliding" in kinds else 0
    # Gemma 4 gives the sliding layers' figures under the usual names, and MiMo those of the full layers.
    full_head = text.first("global_head_dim") or head
    full_heads = text.first("num_global_key_value_heads") or kv_heads
    window_head = text.first("swa_head_dim") or head
    window_heads = text.first("swa_num_key_value_heads") or kv_heads
    if not window:
        full_head, full_heads = max(full_head, window_head), max(full_heads, window_heads)
    rank, value = text.first("kv_lora_rank"), text.first("v_head_dim")
    # DeepSeek's index is in 8 bits, with a scale of 32.
    index = (text.first("index_head_dim") + 4) // 2 if text.first("index_head_dim") else 0
    with_kv = kinds.count("full") + kinds.count("sliding") if heads else 0
    fields = {
        "kv_heads": full_heads,
        "head_size": full_head,
        "value_size": value if value != full_head else 0,
        "latent_size": rank + text.first("qk_rope_head_dim") if rank else 0,
        "index_size": index or text.table("sparse_attention_config").first("sparse_index_dim"),
        "layers_without_kv": len(kinds) - with_kv,
        "window": window,
        "window_layers": kinds.count("sliding") if window else 0,
        "window_kv_heads": window_heads if window and window_heads != full_heads else 0,
        "window_head_size": window_head if window and window_head != full_head else 0,
        "state_size": recurrent_layer(text, hidden).state_size * (kinds.count("recurrent") or len(kinds)),
    }
    if ratios := text.numbers("compress_ratios")[: len(kinds)]:
        fields |= _compressed(ratios, head, text.first("index_head_dim"))
    return fields


def _grouped_heads(text: Figures, heads: int) -> int:
    """The KV heads where no setting counts them: from the layers' own group sizes, or else one for each head."""
    blocks = text.get("block_configs")
    if not isinstance(blocks, list):
        return heads
    groups = [Figures(block).table("attention").first("n_heads_in_group") for block in blocks]
    return heads // min(filter(None, groups), default=1)


def _compressed(ratios: list[int], head: int, index: int) -> dict[str, int]:
    """DeepSeek V4 keeps one latent for every few tokens. Layers that keep one in 4 also have an index."""
    kept, in_hand = 0.0, 0
    for ratio in ratios:
        values = head + index if ratio == 4 else head
        in_hand += 2 * head
        if ratio > 1:
            kept += values / ratio
            # A value and a score in 32 bits each, twice where the groups overlap.
            in_hand += 8 * values * (2 if ratio == 4 else 1)
    return {"latent_size": math.ceil(kept / len(ratios)) or head, "index_size": 0, "compressor_size": in_hand}


def _weights(shape: Shape, text: Figures, kinds: list[Kind]) -> dict[str, int]:
    """The fields that say how the weights can be divided among GPUs."""
    hidden, recurrent = shape.hidden_size, recurrent_layer(text, shape.hidden_size)
    experts = text.first("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
    width = shape.expert_width or shape.feed_forward
    shared = text.first(
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "shared_intermediate_size",
        "share_expert_dim",
    ) or width * text.first("n_shared_experts", "num_shared_experts")
    # Nemotron-H's feed-forward steps are layers of their own, with two matrices where others have three.
    steps = kinds.count("feed_forward") or shape.layers
    matrices = 2 if "feed_forward" in kinds else 3
    dense_steps = min(text.first("first_k_dense_replace"), steps) if experts else steps
    sparse_steps = (steps - dense_steps) // (text.first("interleave_moe_layer_step") or 1)
    dense_steps = steps - sparse_steps
    expert_input = text.first("moe_latent_size", "routed_expert_hidden_size")
    in_experts = sparse_steps * experts * matrices * (expert_input or hidden) * width

    attention, undivided = _attention_parameters(shape, text)
    with_kv = shape.layers - shape.layers_without_kv
    undivided = with_kv * undivided + sparse_steps * hidden * (experts + 2 * expert_input)
    others = with_kv * attention + kinds.count("recurrent") * 4 * hidden * recurrent.width + undivided
    others += matrices * hidden * (dense_steps * shape.feed_forward + sparse_steps * shared)
    others += 2 * shape.vocabulary * hidden

    widths = (shape.feed_forward if dense_steps else 0, shared)
    block = shape.block_size or 1
    cuts = [each // block if each % block == 0 else each for each in widths]
    rotary = text.first("qk_rope_head_dim") * 2 or shape.head_size + shape.window_head_size
    return {
        "parameters": in_experts + others,
        "expert_parameters": in_experts,
        "replicated_size": 2 * undivided,
        "rotary_size": 2 * rotary * shape.max_context,
        "tensor_divisor": math.gcd(*cuts, recurrent.divisor, text.first("o_groups")),
    }


def _attention_parameters(shape: Shape, text: Figures) -> tuple[int, int]:
    """Of one layer: those that are divided by head, and those that every GPU has."""
    hidden, heads = shape.hidden_size, shape.heads
    if not shape.latent_size:
        return 2 * hidden * shape.head_size * (heads + shape.kv_heads), 0
    query, latent = text.first("q_lora_rank"), text.first("kv_lora_rank") or shape.head_size
    key = text.first("qk_nope_head_dim") + text.first("qk_rope_head_dim")
    value = text.first("v_head_dim") or text.first("o_lora_rank") // 4
    index = query * text.first("index_n_heads") * text.first("index_head_dim")
    by_head = (query or hidden) * key + latent * (key + value) + hidden * value
    return heads * by_head, hidden * (query + latent) + index


def _quantization(config: dict[str, Any], text: Figures) -> Figures:
    names = ("quantization_config", "quantization")
    return Figures(config).table(*names) or text.table(*names)


def _method(quantization: Figures) -> str:
    if quantization.get("qformat_weight") == "fp8_e4m3":  # As Mistral's own format says it.
        return "fp8"
    return str(quantization.get("quant_algo") or quantization.get("quant_method") or "").lower()[:40]


def _block_size(quantization: Figures) -> int:
    groups = quantization.table("config_groups")
    schemes = [quantization, *(groups.table(name).table("weights") for name in groups)]
    return max(scheme.first("weight_block_size", "block_structure", "group_size") for scheme in schemes)
