"""Tells a model's layers apart. Nearly every family has its own way to say which layer is of which kind."""

import math
from typing import Any, Literal, NamedTuple

Kind = Literal["full", "sliding", "recurrent", "feed_forward"]

_MAX_LAYERS = 4096
_NAMES: dict[str, Kind] = {
    **dict.fromkeys(("sliding_attention", "chunked_attention"), "sliding"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "M"), "recurrent"),
    **dict.fromkeys(("moe", "mlp", "E", "-"), "feed_forward"),
}


class Figures(dict[str, Any]):
    """A table of settings, in which a value of the wrong type counts as left out."""

    def __init__(self, settings: object) -> None:
        super().__init__(settings if isinstance(settings, dict) else {})

    def numbers(self, key: str) -> list[int]:
        """A setting that has one number, or one for each layer."""
        value = self.get(key)
        values = value if isinstance(value, list) else [value]
        return [each for each in values if type(each) is int and 0 <= each < 2**31]

    def first(self, *keys: str) -> int:
        """The first of these that is given, else 0. Of one for each layer, the largest."""
        return next(filter(None, (max(self.numbers(key), default=0) for key in keys)), 0)

    def table(self, *keys: str) -> "Figures":
        return Figures(next(filter(None, map(self.get, keys)), None))


def layer_kinds(text: Figures) -> list[Kind]:
    """Full attention, the largest kind, unless the settings say otherwise. Empty when they give no layers."""
    layers = min(text.first("num_hidden_layers", "n_layer", "n_layers", "num_layers"), _MAX_LAYERS)
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        names = text.get(key)
        # Some list their draft layers too, and some give no number of layers beside the list.
        if isinstance(names, list | str) and layers <= len(names) <= _MAX_LAYERS:
            return [_NAMES.get(str(name), "full") for name in names[: layers or None]]
    if len(marks := text.numbers("hybrid_layer_pattern")) == layers:
        return ["sliding" if mark else "full" for mark in marks]
    if len(marks := text.numbers("attn_type_list")) == layers:
        return ["full" if mark else "recurrent" for mark in marks]
    if recurrent := text.table("linear_attn_config").numbers("kda_layers"):
        return ["recurrent" if number in recurrent else "full" for number in range(1, layers + 1)]
    period, other = _period(text)
    return [other if number % period else "full" for number in range(1, layers + 1)]


def _period(text: Figures) -> tuple[int, Kind]:
    """Every how many layers one has full attention, and the kind of the others."""
    if period := text.first("full_attention_interval", "attn_layer_period"):
        return period, "recurrent"
    if type(text.get("sliding_window_pattern")) is int and (period := text.first("sliding_window_pattern")):
        return period, "sliding"
    # These families' settings may leave it to their code.
    family = str(text.get("model_type"))
    return {"gemma2": 2, "gemma3_text": 6, "llama4_text": 4}.get(family, 1), "sliding"


class RecurrentLayer(NamedTuple):
    """Gives the sizes of one recurrent layer, for the memory estimate."""

    state_size: int
    """Bytes for one request in 32 bits: a matrix, and the last inputs of its convolution."""
    width: int
    divisor: int
    """What the tensor-parallel size must divide."""


def recurrent_layer(text: Figures, hidden: int) -> RecurrentLayer:
    delta = text.table("linear_attn_config")
    if state := text.first("linear_key_head_dim"):
        heads, groups = text.first("linear_num_value_heads"), text.first("linear_num_key_heads")
        width, kernel = heads * text.first("linear_value_head_dim"), text.first("linear_conv_kernel_dim")
    elif state := delta.first("head_dim"):
        heads = groups = delta.first("num_heads")
        width, kernel = heads * state, delta.first("short_conv_kernel_size")
    elif state := text.first("mamba_d_state", "ssm_state_size", "state_size"):
        heads, groups = (
            text.first("mamba_num_heads", "mamba_n_heads"),
            text.first("mamba_n_groups", "n_groups"),
        )
        width = text.first("mamba_d_ssm") or heads * text.first("mamba_head_dim")
        width = width or hidden * (text.first("mamba_expand", "expand") or 2)
        kernel = text.first("mamba_d_conv", "conv_kernel")
    elif 0 in text.numbers("attn_type_list"):
        heads, state = text.first("num_attention_heads"), text.first("head_dim")
        width, groups, kernel = heads * state, 0, 1
    else:
        return RecurrentLayer(4 * hidden * text.first("conv_L_cache"), hidden, 0)
    size = 4 * (width * state + ((kernel or 4) - 1) * (width + 2 * groups * state))
    # A single group is copied to every GPU.
    return RecurrentLayer(size, width, math.gcd(heads, groups if groups > 1 else 0))
