"""Reads the figures that decide a model's memory from its GGUF header."""

from llmgw.artifacts.gguf_header import Header
from llmgw.proto.weights import Shape
from llmgw.util.errors import BadInput

_FULL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4}
"""Every how many layers one has full attention, for the families of which llama.cpp's code alone knows it."""


class _Fields:
    """The fields of a header that belong to its architecture."""

    def __init__(self, header: Header, architecture: str, label: str) -> None:
        self._header, self.architecture, self._label = header, architecture, label

    def get(self, key: str) -> object:
        return self._header.fields.get(f"{self.architecture}.{key}")

    def figure(self, key: str, default: int | None = 0) -> int:
        """Of one for each layer, the largest, which never underestimates memory."""
        value = self._header.fields.get(f"{self.architecture}.{key}", default)
        if isinstance(value, list):
            value = max(value, default=None)
        if not isinstance(value, int) or value < 0:
            raise BadInput(f"{self._label} has no valid {self.architecture}.{key} in its header")
        return value


def shape_of(header: Header, architecture: str, label: str) -> Shape:
    fields = _Fields(header, architecture, label)
    figure = fields.figure
    hidden, layers = figure("embedding_length", None), figure("block_count", None)
    heads, tokens = figure("attention.head_count"), header.fields.get("tokenizer.ggml.tokens")
    head = figure("attention.key_length", hidden // heads if heads else 0)
    value, without_kv = figure("attention.value_length", head), _layers_without_kv(fields, layers, heads)
    # A file made before llama.cpp had MLA lacks this key, and is run with whole keys and values.
    latent = head + figure("attention.indexer.key_length") if figure("attention.key_length_mla") else 0
    shape = Shape(
        architecture=architecture,
        layers=layers,
        hidden_size=hidden,
        heads=heads,
        kv_heads=figure("attention.head_count_kv", heads),
        head_size=head,
        vocabulary=figure("vocab_size", tokens if isinstance(tokens, int) else 0),
        max_context=figure("context_length", None),
        value_size=value if value != head else 0,
        latent_size=latent,
        layers_without_kv=without_kv,
        window=figure("attention.sliding_window"),
        state_size=_state_size(fields, hidden, heads) * (without_kv or layers),
        feed_forward=figure("feed_forward_length"),
        expert_width=figure("expert_feed_forward_length"),
        experts_used=figure("expert_used_count"),
        causal=fields.get("attention.causal") is not False,
    )
    return shape.model_copy(update=_sliding_layers(fields, shape) | _parameters(fields, shape))


def _layers_without_kv(fields: _Fields, layers: int, heads: int) -> int:
    each = fields.get("attention.head_count_kv")
    if isinstance(each, list) and 0 in each:
        return min(each.count(0), layers)
    if interval := fields.figure("full_attention_interval"):
        return layers - layers // interval
    return 0 if heads else layers


def _state_size(fields: _Fields, hidden: int, heads: int) -> int:
    """Bytes of one recurrent layer's state in 32 bits."""
    figure = fields.figure
    inner = figure("ssm.inner_size") or heads * figure("kda.head_dim")
    state = figure("ssm.state_size") or figure("kda.head_dim")
    convolution = max(figure("ssm.conv_kernel") - 1, 0) * (inner + 2 * figure("ssm.group_count") * state)
    others = hidden * (figure("wkv.head_size") + figure("token_shift_count") + figure("shortconv.l_cache"))
    return 4 * (inner * state + convolution + others)


def _sliding_layers(fields: _Fields, shape: Shape) -> dict[str, int]:
    if not shape.window or shape.layers_without_kv:
        return {}
    slides = fields.get("attention.sliding_window_pattern")
    if not isinstance(slides, list) or len(slides) != shape.layers:
        period = slides if type(slides) is int and slides > 0 else _FULL_EVERY.get(shape.architecture, 1)
        return {"window_layers": shape.layers - shape.layers // period}
    found = {
        "window_layers": sum(map(bool, slides)),
        "window_head_size": fields.figure("attention.key_length_swa"),
    }
    each = fields.get("attention.head_count_kv")
    if isinstance(each, list) and len(each) == len(slides) and any(slides) and not all(slides):
        found["kv_heads"] = max(
            int(heads) for heads, sliding in zip(each, slides, strict=True) if not sliding
        )
        found["window_kv_heads"] = max(
            int(heads) for heads, sliding in zip(each, slides, strict=True) if sliding
        )
    return found


def _parameters(fields: _Fields, shape: Shape) -> dict[str, int]:
    hidden, experts = shape.hidden_size, fields.figure("expert_count")
    dense = min(fields.figure("leading_dense_block_count"), shape.layers) if experts else shape.layers
    width = shape.expert_width or shape.feed_forward
    in_experts = (shape.layers - dense) * experts * 3 * hidden * width
    attention = 2 * hidden * shape.head_size * (shape.heads + shape.kv_heads)
    others = (
        shape.layers * attention + dense * 3 * hidden * shape.feed_forward + 2 * shape.vocabulary * hidden
    )
    return {"parameters": in_experts + others, "expert_parameters": in_experts}
