"""Families of models that write tool calls and reasoning in the same way, and how to recognise each.

A repository's name plays no part, since a fine-tune or a local folder can have any.
"""

# DeepSeek's tokens are written with full-width bars.
# ruff: noqa: RUF001

import re
from dataclasses import dataclass
from functools import lru_cache

from llmgw.engines import chat_template
from llmgw.proto.weights import Weights

ALWAYS = ""
"""As `Family.thinks_if`, the pattern that every template matches."""


@dataclass(frozen=True)
class Family:
    """Says how to recognise the models that write tool calls and reasoning in one way."""

    name: str
    markers: tuple[str, ...] = ()
    """Patterns that the family's chat template has, all of them."""
    architectures: tuple[str, ...] = ()
    """How its class or its `model_type` begins, in lower case and without underscores or hyphens."""
    like: tuple[str, ...] = ()
    """Families whose markers its template has too. The architecture then tells them apart."""
    thinks_if: str | None = None
    """A pattern in the template of a model that reasons. Left out, the template must open or switch `<think>`."""
    built_in: bool = False
    """The engines write the prompts of its architectures in code, and need no template."""
    may_hide_tools: bool = False
    """Its makers' template writes past calls, but leaves out the tools of the request."""


_XML = r"<function=|<parameter="
_JSON_CALL = r"""<tool_call>[^<]{0,80}\{\s?\\?["']name\\?["']"""
_DEEPSEEK = "<｜(tool▁|Assistant｜>)"
_ARG_KEY = "<arg_key>"
_NAME_THEN_KEY = r"<tool_call>\{[^\n<]{0,80}\}<arg_key>|'<tool_call>' ?[+~] ?tc\.name"
"""From GLM-4.7 on, no new line follows the function's name."""
_ANY_GLM = ("glm-4.7", "arg-key")

FAMILIES = (
    # The first match counts, so a family comes before any whose markers or architectures it shares.
    Family("gpt-oss", (), ("gptoss",), thinks_if=ALWAYS, built_in=True),
    Family("kimi-k3", (), ("kimik3",), thinks_if=ALWAYS, built_in=True),
    Family("kimi-k2.5", (), ("kimik25",), like=("kimi-k2",), thinks_if=ALWAYS),
    Family("kimi-k2", (r"<\|tool_calls_section_begin\|>",), ("kimik2", "kimilinear"), thinks_if="<think>"),
    Family("deepseek-v4.1", ("｜DSML｜", " calls>"), ("deepseekv41",), thinks_if=ALWAYS, built_in=True),
    Family(
        "deepseek-v3.2", ("｜DSML｜", "function_calls>"), ("deepseekv32",), thinks_if=ALWAYS, built_in=True
    ),
    Family("deepseek-v4", ("｜DSML｜",), ("deepseekv4",), thinks_if=ALWAYS, built_in=True),
    Family("step-3", ("<steptml:invoke|<｜tool_sep｜>",), ("step3text", "step3vl"), thinks_if="<think>"),
    Family("deepseek-v3.1", (_DEEPSEEK, r"\bthinking\b"), thinks_if=ALWAYS, may_hide_tools=True),
    Family("deepseek-v3", (_DEEPSEEK,), thinks_if="think>", may_hide_tools=True),
    Family("inkling", (r"<\|content_invoke_tool_json\|>",), ("inkling",), thinks_if=ALWAYS, built_in=True),
    Family("muse", ("<atem:function_calls>",), ("museglimmer", "musespark"), thinks_if=ALWAYS),
    Family("gemma-4", (r"<\|tool_call>|<\|channel>",), ("gemma4", "diffusiongemma"), thinks_if=ALWAYS),
    Family("functiongemma", ("<start_function_call>",)),
    Family("minimax-m3", (r"<mm:think>|\]<\]minimax\[>\[",), ("minimaxm3",), thinks_if=ALWAYS),
    Family("minimax-m2", ("<minimax:tool_call>",), ("minimaxm2",), thinks_if=ALWAYS),
    Family("seed-oss", ("<seed:(tool_call|think)>",), ("seedoss",), like=("qwen-xml",), thinks_if=ALWAYS),
    Family("k2-horizon", (r"<ifm\|tool_call>",), ("k2horizon",), thinks_if=r"<ifm\|think>"),
    Family("dots-3", ("<dots_function_call>",), ("dots3",), thinks_if=ALWAYS),
    Family("plamo-3", (r"<\|plamo:begin_tool_request",), thinks_if=r"<\|plamo:begin_think"),
    Family("apertus", (r"<\|tools_prefix\|>",), ("apertus",), thinks_if=r"<\|inner_prefix\|>"),
    Family("gigachat-3", (r"<\|role_sep\|>", "function")),
    Family("command-a-plus", (r"<\|START_ACTION\|>", r"<\|START_TEXT\|>"), ("cohere2moe",), thinks_if=ALWAYS),
    Family("minicpm-5", (r"<function name=", r"<param name=")),
    Family("lfm-2-moe", (), ("lfm2moe",), like=("lfm-2",), thinks_if="<think>"),
    Family("lfm-2", (r"<\|tool_(call|list)_start\|>",), ("lfm2",)),
    Family(
        "intern-s1", (r"<\|action_start\|>", "<think>"), ("interns1",), like=("internlm",), thinks_if=ALWAYS
    ),
    Family("internlm", (r"<\|action_start\|>",)),
    Family("hunyuan-4", (), ("hyv4",), like=("hunyuan-3", *_ANY_GLM), thinks_if=ALWAYS),
    Family("hunyuan-3", ("<tool_sep",), ("hyv3",), like=_ANY_GLM, thinks_if=ALWAYS),
    Family(
        "hunyuan-a13b", ("<tool_calls>", r"<\|extra_0\|>"), ("hunyuanmoe", "hunyuanv1moe"), thinks_if=ALWAYS
    ),
    Family("laguna", (_ARG_KEY, "<assistant>"), ("laguna",), like=_ANY_GLM, thinks_if=ALWAYS),
    Family("ling-3", (), ("bailingmoev3",), like=_ANY_GLM, thinks_if=ALWAYS),
    Family("glm-5", (), ("glmmoedsa",), like=_ANY_GLM, thinks_if=ALWAYS),
    Family("glm-4.7-flash", (), ("glm4moelite", "glm5"), like=_ANY_GLM, thinks_if=ALWAYS),
    Family("glm-4.7", (_ARG_KEY, _NAME_THEN_KEY), thinks_if="<think>|gMASK"),
    Family("glm-4.5", (), ("glm4moe", "glm4v"), like=("arg-key",), thinks_if=ALWAYS),
    Family("arg-key", (_ARG_KEY,)),
    Family("nemotron-2", ("<TOOLCALL>",)),
    Family("granite-4-thinking", (_XML, "truncate_history_thinking", "defer_loading"), thinks_if=ALWAYS),
    Family(
        "nemotron-3",
        (_XML, "truncate_history_thinking"),
        ("nemotronh",),
        like=("qwen-xml",),
        thinks_if=f"think|{_XML}",
    ),
    Family("step-3.5", (), ("step3p",), like=("qwen-xml",), thinks_if=ALWAYS),
    Family("mimo-2-flash", (), ("mimov2flash",), like=("qwen-xml",), thinks_if=ALWAYS),
    Family("mimo-2", (), ("mimov2",), like=("qwen-xml",), thinks_if=ALWAYS),
    Family("trinity", (), ("afmoe",), like=("qwen-xml",), thinks_if="<think>"),
    Family("qwen-3.5", (), ("qwen35", "qwen4", "interns2"), like=("qwen-xml",), thinks_if=ALWAYS),
    Family("qwen-xml", ("<function=", "<parameter=|<tool_call>"), ("minicpmv46", "minicpmv47")),
    Family("granite-3", (r"<\|tool_call\|>", r"<\|start_of_role\|>"), thinks_if="Here is my thought process"),
    Family("granite-4", ("<tool_call>", r"<\|start_of_role\|>"), ("granitemoehybrid",), like=("hermes",)),
    Family("ernie-4.5", ("<tool_call>", "<response>"), thinks_if="<think>"),
    Family("longcat", ("<longcat_tool_call>",), ("longcat",)),
    Family("qwen-3", (), ("qwen3",), like=("hermes",)),
    Family("hermes", (_JSON_CALL,)),
    Family(
        "mistral",
        (r"\[(TOOL_CALLS|AVAILABLE_TOOLS)\]",),
        ("ministral3", "mistrallarge3", "mistral4"),
        thinks_if=r"\[THINK\]",
    ),
    Family("olmo-3", ("<function_calls>", "<functions>")),
    Family("phi-4-mini", (r"<\|tool\|>", r"<\|/tool\|>"), may_hide_tools=True),
    Family("llama-4", (r"<\|python_start\|>",), ("llama4",)),
    Family("llama-3", (r"<\|python_tag\|>|Environment: ipython",)),
    # Only `_by_weaker_signs` and `_identify` choose these.
    Family("deepseek-r1-distil", thinks_if="think>"),
    Family("jamba"),
)
BY_NAME = {family.name: family for family in FAMILIES}
UNKNOWN = Family("unknown")

_WITH_TOOLS = {
    "qwen2": "hermes",
    "jamba": "jamba",
    "granite": "granite-3",
    "internlm": "internlm",
    "olmo3": "olmo-3",
}
"""Architectures whose models call tools in one way, if they do at all."""
_BY_VOCABULARY = {
    ("llama", 128_256): "llama-3",
    ("mistral", 32_768): "mistral",
    ("mistral", 131_072): "mistral",
    ("mixtral", 32_768): "mistral",
    ("deepseekv3", 129_280): "deepseek-v3",
}
"""Many makers use these architectures, and vLLM does not start if a parser's tokens are not in the tokenizer."""


def identify(weights: Weights) -> Family:
    if weights.mistral_format:
        return BY_NAME["mistral"]
    vocabulary = weights.shape.vocabulary if weights.shape else 0
    return _identify(_names(weights), weights.chat_template or "", vocabulary)


def has_architecture(weights: Weights, *beginnings: str) -> bool:
    """Each is written as in `Family.architectures`."""
    return _begins(_names(weights), *beginnings)


def is_built_in(weights: Weights, family: Family) -> bool:
    """Whether the engines write this model's prompts without its template."""
    return weights.mistral_format or (family.built_in and has_architecture(weights, *family.architectures))


def thinks(weights: Weights, family: Family) -> bool:
    """Whether the model reasons before it answers, at least on request.

    A doubt counts as no: most reasoning parsers would take the whole of a plain answer for reasoning.
    """
    template = weights.chat_template or ""
    if family.built_in and is_built_in(weights, family):
        return True
    if _transcribes(_names(weights)) or chat_template.skips_thinking(template):
        return False
    if family.thinks_if is not None:
        return re.search(family.thinks_if, template) is not None
    if family.name == "qwen-3" and not chat_template.reads_past_thinking(template):
        return "<think>" in template or "enable_thinking" in template
    return chat_template.asks_for_thinking(template)


def _names(weights: Weights) -> tuple[str, ...]:
    names = [*weights.classes, weights.shape.architecture] if weights.shape else weights.classes
    return tuple(re.sub("[_-]", "", name.lower()) for name in names)


def _begins(names: tuple[str, ...], *beginnings: str) -> bool:
    return any(name.startswith(beginnings) for name in names)


def _transcribes(names: tuple[str, ...]) -> bool:
    """Models for OCR and speech keep the template of the chat model that they were made from."""
    return any(re.search("(ocr|asr)2?(for|$)", name) for name in names)


@lru_cache(maxsize=256)
def _identify(names: tuple[str, ...], template: str, vocabulary: int) -> Family:
    if _transcribes(names):
        return UNKNOWN
    usual = next((family for family in FAMILIES if _begins(names, *family.architectures)), None)
    marked = next((family for family in FAMILIES if has_markers(template, family)), None)
    if usual and (usual.built_in or marked is None or marked.name in usual.like):
        return usual
    if marked and marked.name in ("deepseek-v3", "deepseek-v3.1") and _begins(names, "llama", "qwen"):
        # They have R1's template, and neither its tokens for tool calls nor its training.
        return BY_NAME["deepseek-r1-distil"]
    return marked or _by_weaker_signs(names, template, vocabulary)


def has_markers(template: str, family: Family) -> bool:
    return bool(family.markers) and all(re.search(marker, template) for marker in family.markers)


def _by_weaker_signs(names: tuple[str, ...], template: str, vocabulary: int) -> Family:
    if "<tool_call>" in template:
        return BY_NAME["hermes"]
    if not chat_template.mentions_tools(template):
        return UNKNOWN
    for architecture, name in _WITH_TOOLS.items():
        if _begins(names, architecture):
            return BY_NAME[name]
    for (architecture, size), name in _BY_VOCABULARY.items():
        if _begins(names, architecture) and vocabulary == size:
            return BY_NAME[name]
    if "<|header_start|>" in template:
        return BY_NAME["llama-4"]
    return BY_NAME["llama-3"] if "<|start_header_id|>" in template else UNKNOWN
