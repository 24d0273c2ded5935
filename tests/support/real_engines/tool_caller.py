"""A tiny Qwen3 whose weights are set by hand so that it thinks, calls a tool, and reads the tool's result.

No model that is small enough for these tests calls tools. This one writes what Qwen3 would, a token at a time, so
the engine's own parsers have to take it apart:

    offered no tools      <think>THOUGHT</think> GREETING
    offered tools         <think>THOUGHT</think> <tool_call>{"name": "get_weather", "arguments": ...}</tool_call>
    given a tool's result <think>THOUGHT</think> REPORT

Each piece of these answers is a token with a dimension of its own, and the output layer maps it to the next piece.
Two attention heads look through the prompt for `<tools>` and `<tool_response>`, and what they find picks the answer.
With CUSTOM in the prompt, the call's argument is named `input`. With NAMESPACE and `__`, the tool's name begins so.
"""

from itertools import pairwise

import numpy as np

from tests.artifacts.models import BYTE_LEVEL, added_token, byte_tokenizer, save_json, save_safetensors

CONTEXT = 40960
THOUGHT = "Let me see."
GREETING, REPORT, ADAPTED = "Hello there.", "It is sunny.", "Ahoy, matey!"
TOOL, ARGUMENTS = "get_weather", {"city": "Paris"}
CUSTOM, NAMESPACE = "<custom>", "sky"

END = "<|im_end|>"
_THINKING = ["\n", "<think>", "Let me", " see.", "</think>"]
"""Every prompt ends with the first of these."""
_CALL = ['\n{"name": "', TOOL, '", "arguments": {"', 'city": "Par', 'is"}}\n']
_ANSWERS = {
    None: ["Hello", " there.", END],
    "offered": ["<tool_call>", *_CALL, "</tool_call>", END],
    "answered": ["It is", " sunny.", END],
    "adapted": ["Ahoy,", " matey!", END],
}
"""By the dimension that picks each. A later one wins over an earlier."""
_MARKERS = {"<tools>": "offered", "<tool_response>": "answered"}
_TOOL_MARKERS = {f"{NAMESPACE}__": "namespaced", CUSTOM: "custom"}
_DETOURS = {"namespaced": [_CALL[0], f"{NAMESPACE}__", TOOL], "custom": [_CALL[2], 'input": "Par', _CALL[4]]}
"""Other ways from one piece of the call to a later one, by the dimension that picks each."""
_TIGHT = [["<tool_call>", '\n{"name":"', TOOL], [TOOL, '", "arguments":{"', _CALL[3]]]
"""Second choices, for SGLang, whose grammar for a strict tool leaves spaces out."""
_WAYS = [_THINKING, *_ANSWERS.values(), *_DETOURS.values(), *_TIGHT]
_PIECES = list(dict.fromkeys([*(piece for way in _WAYS for piece in way), *_MARKERS, *_TOOL_MARKERS]))
_FINDINGS = ["offered", "answered", "adapted", *_DETOURS]
_DIMENSION = {name: n for n, name in enumerate(["constant", "other", *_FINDINGS, *_PIECES])}
_WIDTH, _HEAD, _VOCABULARY, _RANK = 128, 64, 320, 8

TEMPLATE = """\
{%- if tools %}
    {{- '<|im_start|>system\\nYou may call these functions.\\n<tools>\\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\\n' }}{% endfor %}
    {{- '</tools>\\nWrite each call as <tool_call>\\n{"name": NAME, "arguments": OBJECT}\\n</tool_call><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\\n<tool_response>\\n' ~ message.content ~ '\\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' ~ message.role ~ '\\n' ~ (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
            {{- call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}{{ '<think>\\n\\n</think>' }}{% endif %}
{%- endif %}
"""


def _tokenizer():
    """A token for each byte and one for each piece, and the pieces' ids."""
    tokenizer = byte_tokenizer()
    vocabulary = tokenizer["model"]["vocab"]
    texts = dict.fromkeys(["<|im_start|>", *_PIECES[1:]])
    token_of = {text: token for token, text in enumerate(texts, len(vocabulary))}
    added = [added_token(token, text, special=text.startswith("<|")) for text, token in token_of.items()]
    newline = vocabulary[chr(256 + ord("\n"))]
    return tokenizer | {"added_tokens": added, "decoder": BYTE_LEVEL}, token_of | {"\n": newline}


def _embedding(token_of):
    table = np.zeros((_VOCABULARY, _WIDTH))
    table[:, [_DIMENSION["constant"], _DIMENSION["other"]]] = 1
    for piece in _PIECES:
        table[token_of[piece], [_DIMENSION["other"], _DIMENSION[piece]]] = 0, 1
    return table


def _attention():
    """Where the prompt has a head's marker, the head attends to that alone, and sets the marker's dimension to 1."""
    query, key, value, out = np.zeros((4, _WIDTH, _WIDTH))
    normalized = (_WIDTH / 2) ** 0.5  # What the layer's norm makes of each of an embedding's two ones.
    for head, (marker, found) in enumerate(_MARKERS.items()):
        # The position embedding turns this channel so slowly that distance does not matter.
        channel = head * _HEAD + _HEAD // 2 - 1
        query[channel, _DIMENSION["constant"]] = key[channel, _DIMENSION[marker]] = 1
        value[channel, _DIMENSION[marker]] = 1 / normalized
        out[_DIMENSION[found], channel] = 1
    # The first head shares its attention between these and `<tools>`, so each also says that tools are offered.
    channel = _HEAD // 2 - 1
    for own, (marker, found) in enumerate(_TOOL_MARKERS.items(), channel + 1):
        key[channel, _DIMENSION[marker]] = 1
        value[[channel, own], _DIMENSION[marker]] = 1 / normalized
        out[_DIMENSION[found], own] = 1
    sharp = np.full(_HEAD, 2.0)
    return {"q_proj": query, "k_proj": key, "v_proj": value, "o_proj": out, "q_norm": sharp, "k_norm": sharp}


def _output(token_of):
    scores = np.zeros((_VOCABULARY, _WIDTH))
    for pieces in _WAYS:
        for piece, following in pairwise(pieces):
            scores[token_of[following], _DIMENSION[piece]] = 10
    for rank, (picked_by, (first, *_)) in enumerate(_ANSWERS.items()):
        scores[token_of[first], _DIMENSION["</think>"]] = 10 - rank
        if picked_by:
            scores[token_of[first], _DIMENSION[picked_by]] = 2 * rank
    for picked_by, (fork, detour, _) in _DETOURS.items():
        scores[token_of[detour], [_DIMENSION[fork], _DIMENSION[picked_by]]] = 9, 5
    for fork, second, _ in _TIGHT:
        scores[token_of[second], _DIMENSION[fork]] = 8
    scores[token_of[END], _DIMENSION["other"]] = 10
    # So far apart that sampling always takes the best.
    return scores * 10


def write(folder):
    """Writes the checkpoint, and returns its folder."""
    folder.mkdir(parents=True)
    tokenizer, token_of = _tokenizer()
    ones, zeros = np.ones(_WIDTH), np.zeros((_WIDTH, _WIDTH))
    layer = {f"self_attn.{name}": tensor for name, tensor in _attention().items()}
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    layer |= {f"mlp.{name}_proj": zeros for name in ("gate", "up", "down")}
    tensors = {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    tensors |= {"model.embed_tokens": _embedding(token_of), "model.norm": ones, "lm_head": _output(token_of)}
    _write_weights(folder / "model.safetensors", tensors)
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "float32",
        "hidden_act": "silu",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": _WIDTH // _HEAD,
        "num_key_value_heads": _WIDTH // _HEAD,
        "head_dim": _HEAD,
        "max_position_embeddings": CONTEXT,
        "rope_theta": 1e9,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        "vocab_size": _VOCABULARY,
        "eos_token_id": token_of[END],
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    save_json(folder, {"config.json": config, "tokenizer.json": tokenizer, "tokenizer_config.json": settings})
    return folder


def write_adapter(folder):
    """Writes a LoRA adapter that makes the model answer ADAPTED, and returns its folder."""
    folder.mkdir(parents=True)
    v_down, o_down = np.zeros((2, _RANK, _WIDTH))
    v_up, o_up = np.zeros((2, _WIDTH, _RANK))
    # Every token gets the same value in a free channel, so attention passes it on wherever it looks.
    v_down[0, _DIMENSION["constant"]], v_up[0, 0] = (_WIDTH / 2) ** -0.5, 1
    o_down[0, 0], o_up[_DIMENSION["adapted"], 0] = 1, 1
    factors = {"v_proj.lora_A": v_down, "v_proj.lora_B": v_up, "o_proj.lora_A": o_down, "o_proj.lora_B": o_up}
    # SGLang adapts the projections of queries, keys and values as one.
    for name in ("q_proj", "k_proj"):
        factors |= {f"{name}.lora_A": np.zeros_like(v_down), f"{name}.lora_B": np.zeros_like(v_up)}
    tensors = {f"base_model.model.model.layers.0.self_attn.{name}": each for name, each in factors.items()}
    _write_weights(folder / "adapter_model.safetensors", tensors)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK}
    save_json(folder, {"adapter_config.json": config | {"target_modules": modules}})
    return folder


def _write_weights(path, tensors):
    save_safetensors(path, {f"{name}.weight": each.astype(np.float32) for name, each in tensors.items()})
