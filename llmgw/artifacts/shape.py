"""Reads the figures that decide a model's memory from its config.json, whatever its architecture."""

from typing import Any

from llmgw.proto.weights import Shape

_NESTS = ("thinker_config", "text_config", "llm_config", "language_config")
_WITHOUT_KV = ("linear_attention", "mamba", "conv", "recurrent")


def _figure(settings: dict[str, Any], *keys: str) -> int:
    """The first of these that is given, else 0. Of one for each layer, the largest."""
    for key in keys:
        value = settings.get(key)
        given = [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]
        if given and 0 < max(given) < 2**31:
            return max(given)
    return 0


def shape_of(config: dict[str, Any]) -> Shape | None:
    """None when the settings use names that llmgw does not know. What is unsure is counted as the larger."""
    text = config
    for nest in _NESTS:
        if isinstance(text.get(nest), dict):
            text = text[nest]

    def figure(*keys: str) -> int:
        return _figure(text, *keys)

    layers = figure("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    hidden = figure("hidden_size", "n_embd", "d_model", "dim")
    heads = figure("num_attention_heads", "n_head", "n_heads")
    if not (layers and hidden and (heads or figure("state_size"))):
        return None
    head = figure("head_dim", "attention_head_dim", "kv_channels") or (hidden // heads if heads else 0)
    head = max(head, figure("global_head_dim"))
    kinds = _layer_kinds(text, layers)
    kv_layers = sum(kind not in _WITHOUT_KV for kind in kinds) if heads else 0
    window = figure("sliding_window") if "sliding_attention" in kinds else 0
    rank, value = figure("kv_lora_rank"), figure("v_head_dim")
    architecture = str(config.get("model_type"))
    return Shape(
        architecture=architecture if architecture.isprintable() and len(architecture) < 80 else "unknown",
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=figure("num_key_value_heads", "multi_query_group_num") or heads,
        head_size=head,
        vocabulary=figure("vocab_size", "padded_vocab_size") or _figure(config, "vocab_size"),
        max_context=_max_context(config, text),
        value_size=value if value != head else 0,
        latent_size=rank and rank + figure("qk_rope_head_dim") + figure("index_head_dim"),
        layers_without_kv=layers - kv_layers,
        window=window,
        window_layers=kinds.count("sliding_attention") if window else 0,
        state_size=_state_size(text, hidden) * (layers - kv_layers or layers),
        feed_forward=figure("intermediate_size", "n_inner", "ffn_hidden_size", "hidden_dim") or 4 * hidden,
        expert_width=figure("moe_intermediate_size"),
        experts_used=figure("num_experts_per_tok", "experts_per_token", "moe_topk", "top_k_experts"),
        causal="bert" not in architecture and architecture != "mpnet",
        quantization=_quantization(config, text),
    )


def _quantization(config: dict[str, Any], text: dict[str, Any]) -> str:
    settings = config.get("quantization_config") or text.get("quantization_config")
    if not isinstance(settings, dict):
        return ""
    return str(settings.get("quant_algo") or settings.get("quant_method") or "").lower()[:40]


def _max_context(config: dict[str, Any], text: dict[str, Any]) -> int:
    keys = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "model_max_length")
    trained = _figure(text, *keys) or _figure(config, *keys) or 2048
    if config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        return max(trained - 2, 1)  # Their positions start after the padding token's.
    rope = text.get("rope_scaling") or text.get("rope_parameters")
    if isinstance(rope, dict) and (rope.get("rope_type") or rope.get("type")) == "yarn":
        factor = rope.get("factor")
        if isinstance(factor, int | float) and 1 < factor < 2**10:
            return max(trained, int(_figure(rope, "original_max_position_embeddings") * factor))
    return trained


def _layer_kinds(text: dict[str, Any], layers: int) -> list[str]:
    """Full attention, the largest kind, unless the settings say otherwise."""
    layers = min(layers, 4096)
    for key in ("layer_types", "layers_block_type"):
        if isinstance(kinds := text.get(key), list) and len(kinds) == layers:
            return [str(kind) for kind in kinds]
    if isinstance(pattern := text.get("hybrid_override_pattern"), str) and len(pattern) == layers:
        return ["attention" if mark == "*" else "mamba" for mark in pattern]
    for key, other in (
        ("full_attention_interval", "linear_attention"),
        ("attn_layer_period", "mamba"),
        ("sliding_window_pattern", "sliding_attention"),
    ):
        if type(text.get(key)) is int and (period := _figure(text, key)) and layers % period == 0:
            return [other if index % period else "attention" for index in range(layers)]
    return ["attention"] * layers


def _state_size(text: dict[str, Any], hidden: int) -> int:
    """Bytes of one recurrent layer's state in 32 bits: a matrix, and the last inputs of its convolution."""

    def figure(*keys: str) -> int:
        return _figure(text, *keys)

    if state := figure("linear_key_head_dim"):
        inner = figure("linear_num_value_heads") * figure("linear_value_head_dim")
        groups, kernel = figure("linear_num_key_heads"), figure("linear_conv_kernel_dim")
    elif state := figure("mamba_d_state", "ssm_state_size", "state_size"):
        inner = figure("mamba_d_ssm") or figure("mamba_num_heads") * figure("mamba_head_dim")
        inner = inner or hidden * (figure("mamba_expand", "expand") or 2)
        groups, kernel = figure("mamba_n_groups", "n_groups"), figure("mamba_d_conv", "conv_kernel")
    else:
        return 4 * hidden * figure("conv_L_cache")
    return 4 * (inner * state + ((kernel or 4) - 1) * (inner + 2 * groups * state))
