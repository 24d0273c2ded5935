"""One model for both engines, so that the same tests can expect the same words from each.

It is `tool_caller`, with a template as strict as Qwen3.5's: a `system` message has to come first, and
there is no `developer` role.
"""

import gguf

from llmgw.artifacts.convert.tokenizer import add_byte_level
from llmgw.artifacts.tree import LocalTree
from tests.artifacts import reference
from tests.artifacts.models import finish_gguf
from tests.support.real_engines import tool_caller

NAME = "coder"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": tool_caller.TOOL, "description": "Tells the weather.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": tool_caller.TOOL, "description": FUNCTION["description"], "input_schema": SCHEMA}

_STRICT = """\
{%- for message in messages %}
    {%- if message.role == 'system' and not loop.first %}
        {{- raise_exception('Only the first message may be a system message.') }}
    {%- elif message.role not in ['system', 'user', 'assistant', 'tool'] %}
        {{- raise_exception('This role is unknown.') }}
    {%- endif %}
{%- endfor %}
"""
_CONTENT = "{{- '<|im_start|>' ~ message.role ~ '\\n' ~ (message.content or '') }}"
# llama.cpp learns how a model marks its reasoning from how the template writes that of an earlier turn.
_WITH_REASONING = """\
{{- '<|im_start|>' ~ message.role ~ '\\n' }}
        {%- if message.reasoning_content %}{{ '<think>' ~ message.reasoning_content ~ '</think>' }}{% endif %}
        {{- message.content or '' }}"""
_LENIENT = tool_caller.TEMPLATE.replace(_CONTENT, _WITH_REASONING)
TEMPLATE = _STRICT + _LENIENT
FORGETFUL = _LENIENT.replace(
    "in messages", "in messages if message.role != 'system' or message == messages[0]"
)
"""A template that skips every `system` message but a first one, and raises no error."""


def write_checkpoint(folder):
    """Writes the model as vLLM loads it, and returns its folder."""
    tool_caller.write(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_gguf(folder):
    """Writes the model as llama.cpp loads it, and returns its file."""
    checkpoint, path = write_checkpoint(folder / "checkpoint"), folder / "coder.gguf"
    config, tensors = reference.load(checkpoint)
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    with LocalTree.of_folder(NAME, checkpoint) as tree:
        add_byte_level(writer, tree, config, config["vocab_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config["num_hidden_layers"])
    for name, values in tensors.items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values.astype("float32"))
    return finish_gguf(writer, path)


def weather_tool():
    """The tool that the model calls, as a Python function, and the list of the cities that it is asked for."""
    cities = []

    def get_weather(city: str) -> str:
        """Tells the weather."""
        cities.append(city)
        return "sunny"

    return get_weather, cities
