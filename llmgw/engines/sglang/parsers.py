"""Which of SGLang's tool and reasoning parsers a model needs.

They are named, and not left to SGLang's `auto`. That finds no tool parser for Llama 3, Qwen2.5 or Qwen3-Instruct,
takes any `</think>` in a template to mean that the model always reasons, and decides only once the engine starts.
"""

from llmgw.engines.parsers import Catalog, Parsers, with_model_args
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights

TOOL_PARSERS = frozenset({
    "auto", "apertus2509", "beam", "cohere_command4", "deepseekv3", "deepseekv31", "deepseekv32",
    "deepseekv4", "deepseekv41", "dots", "gemma4", "gigachat3", "gigachat35", "glm", "glm45", "glm47",
    "gpt-oss", "hermes", "hunyuan", "inkling", "interns1", "iquest_q1", "k2_horizon", "kimi_k2", "kimi_k3",
    "lfm2", "ling3", "llama3", "mimo", "minicpm5", "minimax-m2", "minimax-m3", "mistral", "muse", "nanbeige",
    "poolside_v1", "pythonic", "qwen", "qwen25", "qwen3_coder", "response_template", "spark25", "step3",
    "step3p5", "trinity",
})  # fmt: skip
REASONING_PARSERS = frozenset({
    "auto", "apertus2509", "beam", "cohere_command4", "deepseek-r1", "deepseek-v3", "deepseek-v4",
    "deepseek-v41", "dots", "gemma4", "gigachat35", "glm45", "gpt-oss", "granite_thinking_parser", "hunyuan",
    "inkling", "interns1", "iquest_q1", "k2_horizon", "kimi", "kimi_k2", "kimi_k3", "ling3", "mimo",
    "minimax", "minimax-append-think", "minimax-m3", "mistral", "muse", "nanbeige", "nemotron_3",
    "poolside_v1", "qwen3", "qwen3-thinking", "response_template", "step3", "step3p5",
})  # fmt: skip

_BY_FAMILY: dict[str, tuple[str | None, str | None]] = {
    "apertus": ("apertus2509", "apertus2509"),
    "arg-key": ("glm45", "glm45"),
    "command-a-plus": ("cohere_command4", "cohere_command4"),
    "deepseek-r1-distil": (None, "deepseek-r1"),
    "deepseek-v3": ("deepseekv3", "deepseek-r1"),
    "deepseek-v3.1": ("deepseekv31", "deepseek-v3"),
    "deepseek-v3.2": ("deepseekv32", "deepseek-v3"),
    "deepseek-v4": ("deepseekv4", "deepseek-v4"),
    "deepseek-v4.1": ("deepseekv41", "deepseek-v41"),
    "dots-3": ("dots", "dots"),
    "ernie-4.5": ("hermes", "deepseek-r1"),
    "functiongemma": (None, None),
    "gemma-4": ("gemma4", "gemma4"),
    "gigachat-3": ("gigachat3", None),
    "glm-4.5": ("glm45", "glm45"),
    "glm-4.7": ("glm47", "glm45"),
    "glm-4.7-flash": ("glm47", "glm45"),
    "glm-5": ("glm47", "glm45"),
    "gpt-oss": ("gpt-oss", "gpt-oss"),
    "granite-3": (None, None),
    "granite-4": ("hermes", "qwen3"),
    "granite-4-thinking": ("qwen3_coder", "granite_thinking_parser"),
    "hermes": ("hermes", "qwen3"),
    "hunyuan-3": ("hunyuan", "hunyuan"),
    "hunyuan-4": ("hunyuan", "hunyuan"),
    "hunyuan-a13b": (None, None),
    "inkling": ("inkling", "inkling"),
    "intern-s1": ("interns1", "interns1"),
    "internlm": ("interns1", None),
    "jamba": (None, None),
    "k2-horizon": ("k2_horizon", "k2_horizon"),
    "kimi-k2": ("kimi_k2", "kimi_k2"),
    "kimi-k2.5": ("kimi_k2", "kimi_k2"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "laguna": ("poolside_v1", "poolside_v1"),
    "lfm-2": ("lfm2", "qwen3"),
    "lfm-2-moe": ("lfm2", "qwen3"),
    "ling-3": ("ling3", "ling3"),
    "llama-3": ("llama3", "qwen3"),
    "llama-4": ("pythonic", None),
    "longcat": (None, None),
    "mimo-2": ("mimo", "mimo"),
    "mimo-2-flash": ("mimo", "qwen3"),
    "minicpm-5": ("minicpm5", "qwen3"),
    "minimax-m2": ("minimax-m2", "minimax"),
    "minimax-m3": ("minimax-m3", "minimax-m3"),
    "mistral": ("mistral", "mistral"),
    "muse": ("muse", "muse"),
    "nemotron-2": (None, None),
    "nemotron-3": ("qwen3_coder", "nemotron_3"),
    "olmo-3": (None, "deepseek-r1"),
    "phi-4-mini": (None, None),
    "plamo-3": (None, None),
    "qwen-3": ("qwen", "qwen3"),
    "qwen-3.5": ("qwen3_coder", "qwen3"),
    "qwen-xml": ("qwen3_coder", "qwen3"),
    "seed-oss": (None, None),
    "step-3": ("step3", "step3"),
    "step-3.5": ("step3p5", "step3p5"),
    "trinity": ("qwen3_coder", "deepseek-r1"),
    "unknown": (None, "qwen3"),
}
_ASSUMES_THINKING = {
    **dict.fromkeys(
        ("qwen3", "dots", "glm45", "ling3", "interns1", "nemotron_3", "granite_thinking_parser"), True
    ),
    **dict.fromkeys(("mimo", "poolside_v1"), False),
}

CATALOG = Catalog("SGLang", TOOL_PARSERS, REASONING_PARSERS, _BY_FAMILY, _ASSUMES_THINKING)


def choose(spec: ModelSpec, weights: Weights, profile: Profile | None = None) -> Parsers:
    return CATALOG.choose(spec, weights, with_model_args(spec, "sglang", profile))


def args(spec: ModelSpec, weights: Weights, profile: Profile) -> list[str]:
    return CATALOG.args(choose(spec, weights, profile), weights, with_model_args(spec, "sglang", profile))
