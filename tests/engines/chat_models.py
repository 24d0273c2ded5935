"""A made-up model of each family: a short template with its markers, its parsers, and what it would write."""

# DeepSeek's tokens are written with full-width bars.
# ruff: noqa: RUF001

from dataclasses import dataclass

from llmgw.proto.weights import Shape, Weights

ANSWER = "It is sunny."
THOUGHT = "Let me look."
ARGUMENTS = '{"city": "Paris"}'

# How the model's turn begins.
OPENS = "<think>\n"
ON = "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
OFF = "{% if enable_thinking is defined and enable_thinking is true %}<think>{% else %}<think></think>{% endif %}"
ON_UNLESS_SET = "{% if enable_thinking | default(true) %}<think>{% else %}</think>{% endif %}"
ON_REQUEST = "{% if thinking %}<think>{% else %}</think>{% endif %}"
PAST_THOUGHTS = "{{ message.content.split('<think>')[-1].split('</think>')[-1] }}"

# What it writes before an answer or a call.
THINKS = f"<think>{THOUGHT}</think>"
GOES_ON_THINKING = f"{THOUGHT}</think>"

# A call of `weather`.
PLAIN_JSON = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
JSON = f"<tool_call>\n{PLAIN_JSON}\n</tool_call>"
FUNCTION = "<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
KEYS = "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n</tool_call>"
TIGHT_KEYS = KEYS.replace("\n", "")
INVOKE = '<invoke name="weather">\n<parameter name="city">Paris</parameter>\n</invoke>'
PYTHON = '[weather(city="Paris")]'
KIMI = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>"
)
INTERN = f'<|action_start|><|plugin|>\n{{"name": "weather", "parameters": {ARGUMENTS}}}<|action_end|>'
LFM = f"<|tool_call_start|>{PYTHON}<|tool_call_end|>"
MISTRAL = f"[TOOL_CALLS] [{PLAIN_JSON}]"


def deepseek(call):
    return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


def dsml(block, gap=""):
    tag = f"｜DSML｜{gap}"
    city = f'<{tag}parameter name="city" string="true">Paris</{tag}parameter>'
    return f'<{tag}{block}>\n<{tag}invoke name="weather">\n{city}\n</{tag}invoke>\n</{tag}{block}>'


V3 = deepseek(f"function<｜tool▁sep｜>weather\n```json\n{ARGUMENTS}\n```")


@dataclass
class Model:
    architecture: str
    vllm: str
    """Its tool parser and its reasoning parser, with a dash for none."""
    sglang: str
    call: str | None
    thought: str = ""
    turn: str = ""
    has: str = ""
    """More of its template."""
    model_type: str = "other"
    vocabulary: int = 1000
    has_template: bool = True
    answer: str = ANSWER

    def parsers(self, engine):
        return tuple(None if name == "-" else name for name in getattr(self, engine).split())

    @property
    def template(self):
        if not self.has_template:
            return None
        return (
            f"{{% if tools %}}{{{{ tools | tojson }}}} Call one so: {self.call or ''}{{% endif %}}{self.has}"
            "{% for message in messages %}{{ message.content }}{% endfor %}"
            f"{{% if add_generation_prompt %}}assistant\n{self.turn}{{% endif %}}"
        )

    @property
    def weights(self):
        return weights(self.architecture, self.template, self.model_type, self.vocabulary)


def weights(architecture, template, model_type="other", vocabulary=1000):
    sizes = {"layers": 1, "hidden_size": 64, "heads": 1, "kv_heads": 1, "head_size": 64, "max_context": 4096}
    return Weights(
        source="hf:any/name",
        format="safetensors",
        classes=[architecture],
        shape=Shape(architecture=model_type, vocabulary=vocabulary, **sizes),
        chat_template=template,
    )


MODELS = {
    "Qwen2.5": Model("Qwen2ForCausalLM", "hermes -", "hermes -", JSON),
    "QwQ": Model("Qwen2ForCausalLM", "hermes qwen3", "hermes qwen3", JSON, GOES_ON_THINKING, OPENS),
    "Qwen3": Model("Qwen3ForCausalLM", "hermes qwen3", "qwen qwen3", JSON, THINKS, ON, PAST_THOUGHTS),
    "Qwen3-Instruct": Model("Qwen3MoeForCausalLM", "hermes -", "qwen -", JSON, has=PAST_THOUGHTS),
    "Qwen3-Thinking": Model(
        "Qwen3MoeForCausalLM", "hermes qwen3", "qwen qwen3", JSON, GOES_ON_THINKING, OPENS, PAST_THOUGHTS
    ),
    "Qwen3-Coder": Model("Qwen3MoeForCausalLM", "qwen3_coder -", "qwen3_coder -", XML),
    "Qwen3.5": Model(
        "Qwen3_5ForConditionalGeneration", "qwen3_coder qwen3", "qwen3_coder qwen3", XML, THINKS, ON
    ),
    "Qwen3.5-small": Model(
        "Qwen3_5ForConditionalGeneration", "qwen3_coder qwen3", "qwen3_coder qwen3", XML, "", OFF
    ),
    "Hermes": Model("LlamaForCausalLM", "hermes -", "hermes -", JSON, has="<|start_header_id|>"),
    "Llama-3": Model("LlamaForCausalLM", "llama3_json -", "llama3 -", PLAIN_JSON, has="<|python_tag|>"),
    "Llama-4": Model("Llama4ForConditionalGeneration", "llama4_pythonic -", "pythonic -", PYTHON),
    "Mistral": Model("MistralForCausalLM", "mistral -", "mistral -", MISTRAL),
    "Magistral": Model(
        "Mistral3ForConditionalGeneration",
        "mistral mistral",
        "mistral mistral",
        MISTRAL,
        f"[THINK]{THOUGHT}[/THINK]",
        has="[THINK]",
    ),
    "DeepSeek-V3": Model("DeepseekV3ForCausalLM", "deepseek_v3 -", "deepseekv3 -", V3),
    "DeepSeek-R1": Model(
        "DeepseekV3ForCausalLM",
        "deepseek_v3 deepseek_r1",
        "deepseekv3 deepseek-r1",
        V3,
        THINKS,
        has=PAST_THOUGHTS,
    ),
    "R1-distil": Model(
        "Qwen2ForCausalLM", "- deepseek_r1", "- deepseek-r1", None, GOES_ON_THINKING, OPENS, V3
    ),
    "DeepSeek-V3.1": Model(
        "DeepseekV3ForCausalLM",
        "deepseek_v31 deepseek_v3",
        "deepseekv31 deepseek-v3",
        deepseek(f"weather<｜tool▁sep｜>{ARGUMENTS}"),
        "",
        ON_REQUEST,
    ),
    "DeepSeek-V3.2": Model(
        "DeepseekV32ForCausalLM",
        "deepseek_v32 deepseek_v3",
        "deepseekv32 deepseek-v3",
        dsml("function_calls"),
        has_template=False,
    ),
    "DeepSeek-V4": Model(
        "DeepseekV4ForCausalLM",
        "deepseek_v4 deepseek_v4",
        "deepseekv4 deepseek-v4",
        dsml("tool_calls"),
        THINKS,
        has_template=False,
    ),
    "DeepSeek-V4.1": Model(
        "DeepseekV41ForCausalLM",
        "deepseek_v41 deepseek_v41",
        "deepseekv41 deepseek-v41",
        dsml("calls", " "),
        THINKS,
        has_template=False,
    ),
    "Kimi-K2": Model("DeepseekV3ForCausalLM", "kimi_k2 -", "kimi_k2 -", KIMI, model_type="kimi_k2"),
    "Kimi-K2-Thinking": Model(
        "DeepseekV3ForCausalLM",
        "kimi_k2 kimi_k2",
        "kimi_k2 kimi_k2",
        KIMI,
        THINKS,
        has=PAST_THOUGHTS,
        model_type="kimi_k2",
    ),
    "Kimi-K2.5": Model(
        "KimiK25ForConditionalGeneration", "kimi_k2 kimi_k2", "kimi_k2 kimi_k2", KIMI, GOES_ON_THINKING, OPENS
    ),
    "Kimi-K3": Model(
        "KimiK3ForConditionalGeneration",
        "kimi_k3 kimi_k3",
        "kimi_k3 kimi_k3",
        '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Paris<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
        f"{THOUGHT}<|close|>think<|sep|><|open|>response<|sep|>",
        has_template=False,
        answer=f"{ANSWER}<|close|>response<|sep|>",
    ),
    "GLM-4.5": Model("Glm4MoeForCausalLM", "glm45 glm45", "glm45 glm45", KEYS, THINKS, ON),
    "GLM-4.7": Model(
        "Glm4MoeForCausalLM",
        "glm47 glm45",
        "glm47 glm45",
        TIGHT_KEYS,
        THINKS,
        ON,
        "<tool_call>{name}<arg_key>",
    ),
    "GLM-5": Model("GlmMoeDsaForCausalLM", "glm47 glm45", "glm47 glm45", TIGHT_KEYS, THINKS, ON),
    "Ling-3": Model("BailingMoeV3ForCausalLM", "ling3 ling3", "ling3 ling3", KEYS, THINKS, ON),
    "Laguna": Model(
        "LagunaForCausalLM",
        "poolside_v1 poolside_v1",
        "poolside_v1 poolside_v1",
        KEYS,
        GOES_ON_THINKING,
        ON_UNLESS_SET,
        "<assistant>",
    ),
    "Hy3": Model(
        "HYV3ForCausalLM",
        "hy_v3 hy_v3",
        "hunyuan hunyuan",
        f"<tool_calls>\n{KEYS.replace('weather', 'weather<tool_sep>')}\n</tool_calls>",
    ),
    "MiniMax-M2": Model(
        "MiniMaxM2ForCausalLM",
        "minimax_m2 minimax_m2",
        "minimax-m2 minimax",
        f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
        GOES_ON_THINKING,
        OPENS,
    ),
    "MiniMax-M3": Model(
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3 minimax_m3",
        "minimax-m3 minimax-m3",
        '<tool_call>\n<invoke name="weather"><city>Paris</city></invoke>\n</tool_call>'.replace(
            "<", "]<]minimax[>[<"
        ),
        f"<mm:think>{THOUGHT}</mm:think>",
    ),
    "Gemma-4": Model(
        "Gemma4ForConditionalGeneration",
        "gemma4 gemma4",
        "gemma4 gemma4",
        '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}<channel|>",
    ),
    "Nemotron-3": Model(
        "NemotronHForCausalLM",
        "qwen3_coder nemotron_v3",
        "qwen3_coder nemotron_3",
        XML,
        GOES_ON_THINKING,
        ON_UNLESS_SET,
    ),
    "Step-3.5": Model(
        "Step3p5ForCausalLM", "step3p5 step3p5", "step3p5 step3p5", XML, GOES_ON_THINKING, OPENS
    ),
    "MiMo-V2-Flash": Model(
        "MiMoV2FlashForCausalLM", "qwen3_xml qwen3", "mimo qwen3", XML.replace("\n", ""), "", OFF
    ),
    "MiMo-V2.5": Model("MiMoV2ForCausalLM", "mimo mimo", "mimo mimo", XML.replace("\n", ""), THINKS, ON),
    "Trinity": Model(
        "AfmoeForCausalLM", "qwen3_coder deepseek_r1", "qwen3_coder deepseek-r1", XML, GOES_ON_THINKING, OPENS
    ),
    "Seed-OSS": Model(
        "SeedOssForCausalLM",
        "seed_oss seed_oss",
        "- -",
        XML.replace("tool_call", "seed:tool_call"),
        THINKS.replace("think>", "seed:think>"),
    ),
    "LFM2.5": Model("Lfm2ForCausalLM", "lfm2 -", "lfm2 -", LFM, has=PAST_THOUGHTS),
    "LFM2.5-MoE": Model("Lfm2MoeForCausalLM", "lfm2 qwen3", "lfm2 qwen3", LFM, THINKS, has=PAST_THOUGHTS),
    "Intern-S1": Model(
        "InternS1ForConditionalGeneration", "internlm deepseek_r1", "interns1 interns1", INTERN, THINKS, ON
    ),
    "MiniCPM5": Model(
        "LlamaForCausalLM",
        "minicpm5 qwen3",
        "minicpm5 qwen3",
        '<function name="weather"><param name="city">Paris</param></function>',
        "",
        OFF,
    ),
    "Dots3": Model(
        "Dots3NoteForCausalLM",
        "dots qwen3",
        "dots dots",
        f"<dots_function_call>\n{INVOKE}\n</dots_function_call>",
        THINKS,
        ON,
    ),
    "Muse": Model(
        "MuseGlimmerForConditionalGeneration",
        "muse_glimmer muse_glimmer",
        "muse muse",
        " to=weather<|message|><atem:function_calls>\n"
        '<atem:invoke name="weather">\n<atem:parameter name="city">Paris</atem:parameter>\n</atem:invoke>\n'
        "</atem:function_calls>",
        f" to=self<|message|>{THOUGHT}<|eom|><|start|>assistant",
        answer=f" to=user<|message|>{ANSWER}",
    ),
    "Inkling": Model(
        "InklingForConditionalGeneration",
        "inkling inkling",
        "inkling inkling",
        f'weather<|content_invoke_tool_json|>{{"name": "weather", "args": {ARGUMENTS}}}<|end_message|>',
        f"<|content_thinking|>{THOUGHT}<|end_message|><|message_model|>",
        has_template=False,
        answer=f"<|content_text|>{ANSWER}<|end_message|>",
    ),
    "Granite-3": Model(
        "GraniteForCausalLM",
        "granite -",
        "- -",
        f"<|tool_call|>[{PLAIN_JSON}]",
        has="<|start_of_role|><think>",
    ),
    "Granite-4": Model(
        "GraniteMoeHybridForCausalLM", "granite4 -", "hermes -", JSON, has="<|start_of_role|>"
    ),
    "Phi-4-mini": Model(
        "Phi3ForCausalLM", "phi4_mini_json -", "- -", f"functools[{PLAIN_JSON}]", has="<|tool|><|/tool|>"
    ),
    "Olmo-3": Model(
        "Olmo3ForCausalLM",
        "olmo3 -",
        "- -",
        '<function_calls>weather(city="Paris")</function_calls>',
        has="<functions>",
    ),
    "LongCat": Model(
        "LongcatFlashForCausalLM", "longcat -", "- -", JSON.replace("tool_call", "longcat_tool_call")
    ),
    "gpt-oss": Model("GptOssForCausalLM", "openai openai_gptoss", "gpt-oss gpt-oss", None, has="<|channel|>"),
    "new": Model("NewForCausalLM", "qwen3_coder qwen3", "qwen3_coder qwen3", XML, GOES_ON_THINKING, OPENS),
}
