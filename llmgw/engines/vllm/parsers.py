"""Which of vLLM's tool and reasoning parsers a model needs."""

from llmgw.engines import arguments, families
from llmgw.engines.parsers import Catalog, Parsers, is_described, with_model_args
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights

TOOL_PARSERS = frozenset({
    "apertus", "cohere_command3", "cohere_command4", "deepseek_v3", "deepseek_v31", "deepseek_v32",
    "deepseek_v4", "deepseek_v41", "dots", "ernie45", "functiongemma", "gemma4", "gigachat3", "glm45",
    "glm47", "granite", "granite-20b-fc", "granite4", "hermes", "hf", "hunyuan_a13b", "hy_v3", "hy_v4",
    "inkling", "internlm", "jamba", "k2_horizon", "kimi_k2", "kimi_k3", "lfm2", "ling3", "llama3_json",
    "llama4_json", "llama4_pythonic", "longcat", "mimo", "minicpm5", "minimax_m2", "minimax_m3", "mistral",
    "muse_glimmer", "olmo3", "openai", "phi4_mini_json", "plamo3", "poolside_v1", "pythonic", "qwen3_coder",
    "qwen3_json", "qwen3_xml", "seed_oss", "step3", "step3p5", "xlam",
})  # fmt: skip
REASONING_PARSERS = frozenset({
    "cohere_command3", "cohere_command4", "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41",
    "ernie45", "gemma4", "glm45", "glm47", "granite", "granite_thinking_parser", "hf", "holo2",
    "hunyuan_a13b", "hy_v3", "hy_v4", "inkling", "k2_horizon", "kimi_k2", "kimi_k3", "ling3", "mimo",
    "minicpmv", "minimax_m2", "minimax_m2_append_think", "minimax_m3", "mistral", "muse_glimmer",
    "nemotron_v3", "olmo3", "openai_gptoss", "plamo3", "poolside_v1", "qwen3", "seed_oss", "step3", "step3p5",
})  # fmt: skip

_BY_FAMILY: dict[str, tuple[str | None, str | None]] = {
    "apertus": ("apertus", None),
    "arg-key": ("glm45", "glm45"),
    "command-a-plus": (None, None),
    "deepseek-r1-distil": (None, "deepseek_r1"),
    "deepseek-v3": ("deepseek_v3", "deepseek_r1"),
    "deepseek-v3.1": ("deepseek_v31", "deepseek_v3"),
    "deepseek-v3.2": ("deepseek_v32", "deepseek_v3"),
    "deepseek-v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek-v4.1": ("deepseek_v41", "deepseek_v41"),
    "dots-3": ("dots", "qwen3"),
    "ernie-4.5": ("ernie45", "ernie45"),
    "functiongemma": ("functiongemma", None),
    "gemma-4": ("gemma4", "gemma4"),
    "gigachat-3": ("gigachat3", None),
    "glm-4.5": ("glm45", "glm45"),
    "glm-4.7": ("glm47", "glm45"),
    "glm-4.7-flash": ("glm47", "glm45"),
    "glm-5": ("glm47", "glm45"),
    "gpt-oss": ("openai", "openai_gptoss"),
    "granite-3": ("granite", "granite"),
    "granite-4": ("granite4", "qwen3"),
    "granite-4-thinking": ("qwen3_coder", "granite_thinking_parser"),
    "hermes": ("hermes", "qwen3"),
    "hunyuan-3": ("hy_v3", "hy_v3"),
    "hunyuan-4": ("hy_v4", "hy_v4"),
    "hunyuan-a13b": ("hunyuan_a13b", "hunyuan_a13b"),
    "inkling": ("inkling", "inkling"),
    "intern-s1": ("internlm", "deepseek_r1"),
    "internlm": ("internlm", None),
    "jamba": ("jamba", None),
    "k2-horizon": ("k2_horizon", "k2_horizon"),
    "kimi-k2": ("kimi_k2", "kimi_k2"),
    "kimi-k2.5": ("kimi_k2", "kimi_k2"),
    "kimi-k3": ("kimi_k3", "kimi_k3"),
    "laguna": ("poolside_v1", "poolside_v1"),
    "lfm-2": ("lfm2", "qwen3"),
    "lfm-2-moe": ("lfm2", "qwen3"),
    "ling-3": ("ling3", "ling3"),
    "llama-3": ("llama3_json", "qwen3"),
    "llama-4": ("llama4_pythonic", None),
    "longcat": ("longcat", None),
    "mimo-2": ("mimo", "mimo"),
    "mimo-2-flash": ("qwen3_xml", "qwen3"),
    "minicpm-5": ("minicpm5", "qwen3"),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
    "minimax-m3": ("minimax_m3", "minimax_m3"),
    "mistral": ("mistral", "mistral"),
    "muse": ("muse_glimmer", "muse_glimmer"),
    "nemotron-2": (None, None),
    "nemotron-3": ("qwen3_coder", "nemotron_v3"),
    "olmo-3": ("olmo3", "olmo3"),
    "phi-4-mini": ("phi4_mini_json", None),
    "plamo-3": ("plamo3", "plamo3"),
    "qwen-3": ("hermes", "qwen3"),
    "qwen-3.5": ("qwen3_coder", "qwen3"),
    "qwen-xml": ("qwen3_coder", "qwen3"),
    "seed-oss": ("seed_oss", "seed_oss"),
    "step-3": ("step3", "step3"),
    "step-3.5": ("step3p5", "step3p5"),
    "trinity": ("qwen3_coder", "deepseek_r1"),
    "unknown": (None, "qwen3"),
}
_ASSUMES_THINKING = {
    **dict.fromkeys(
        ("qwen3", "glm45", "glm47", "ling3", "mimo", "nemotron_v3", "granite_thinking_parser"), True
    ),
    "poolside_v1": False,
}
_TOKENIZER_MODES = {
    "deepseek-v3.2": "deepseek_v32",
    "deepseek-v4": "deepseek_v4",
    "deepseek-v4.1": "deepseek_v41",
    "inkling": "inkling",
    "kimi-k3": "kimi_k3",
}
"""These select vLLM's code for the prompts of a model that ships no template."""
_AUTO_CHOICE = "--enable-auto-tool-choice"

CATALOG = Catalog("vLLM", TOOL_PARSERS, REASONING_PARSERS, _BY_FAMILY, _ASSUMES_THINKING)


def choose(spec: ModelSpec, weights: Weights, profile: Profile | None = None) -> Parsers:
    return CATALOG.choose(spec, weights, with_model_args(spec, "vllm", profile))


def args(spec: ModelSpec, weights: Weights, profile: Profile) -> list[str]:
    """The flags that name the parsers, and those without which they would not work."""
    chosen, profile = choose(spec, weights, profile), with_model_args(spec, "vllm", profile)
    line = CATALOG.args(chosen, weights, profile)
    if chosen.tool and not arguments.has(profile, _AUTO_CHOICE):
        line.insert(0, _AUTO_CHOICE)
    if weights.task == "generate" and is_described(weights):
        for flag, value in _prompt_flags(weights).items():
            if not arguments.has(profile, flag):
                line += [flag, value]
    return line


def _prompt_flags(weights: Weights) -> dict[str, str]:
    family = families.identify(weights)
    if family.name in _TOKENIZER_MODES and families.is_built_in(weights, family):
        return {"--tokenizer-mode": _TOKENIZER_MODES[family.name]}
    if family.name == "glm-5":
        # As in its recipe. Otherwise the template is handed a tool's result as a list of parts.
        return {"--chat-template-content-format": "string"}
    return {}
