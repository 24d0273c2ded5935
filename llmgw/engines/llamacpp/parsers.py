"""What llama.cpp does with a model's tool calls and reasoning. It builds a parser from the chat template."""

from llmgw.engines import arguments, families
from llmgw.engines.parsers import (
    OFF,
    TURNED_OFF,
    Parsers,
    check_name,
    is_described,
    template_problem,
    with_model_args,
)
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights

AUTO = "auto"
TOOL_PARSERS = frozenset({AUTO})
REASONING_PARSERS = frozenset({AUTO, "deepseek", "deepseek-legacy"})

_FORMAT = "--reasoning-format"
_NO_PARSING = "--skip-chat-parsing"
"""The only way to turn tool calls off. It leaves the reasoning in the answer too."""
_TEMPLATE = "--chat-template-file"


def choose(spec: ModelSpec, weights: Weights, profile: Profile | None = None) -> Parsers:
    """Unless the model runs only on llama.cpp, a name that it does not know is meant for another engine."""
    if spec.engine == "llamacpp":
        fix = "remove the line, since it builds its parser from the chat template"
        check_name("tool_parser", spec.tool_parser, TOOL_PARSERS, "llama.cpp", fix)
        check_name("reasoning_parser", spec.reasoning_parser, REASONING_PARSERS, "llama.cpp", fix)
    if weights.task != "generate":
        return Parsers()
    given = _given(spec, profile)
    if spec.tool_parser == OFF:
        return Parsers(no_tools=TURNED_OFF)
    for flag in (_NO_PARSING, "--no-jinja"):
        if flag in given:
            return Parsers(no_tools=f"`args` has {flag}; remove it to turn tool calls on")
    usual = Parsers(AUTO, AUTO) if {_TEMPLATE, "--chat-template"} & given.keys() else _derive(weights)
    reasoning = given.get(_FORMAT) or _named_format(spec) or usual.reasoning
    return Parsers(usual.tool, None if reasoning == OFF else reasoning, usual.no_tools)


def args(spec: ModelSpec, weights: Weights, profile: Profile) -> list[str]:
    if weights.task != "generate":
        return []
    given, line = _given(spec, profile), []
    if spec.tool_parser == OFF and _NO_PARSING not in given:
        line += [_NO_PARSING]
    if (named := _named_format(spec)) and _FORMAT not in given:
        line += [_FORMAT, named]
    return line


def _given(spec: ModelSpec, profile: Profile | None) -> dict[str, str]:
    return arguments.values_of(with_model_args(spec, "llamacpp", profile).args)


def _named_format(spec: ModelSpec) -> str | None:
    return spec.reasoning_parser if spec.reasoning_parser in (OFF, *REASONING_PARSERS) else None


def _derive(weights: Weights) -> Parsers:
    if not is_described(weights):
        return Parsers()
    family = families.identify(weights)
    problem = template_problem(weights, family, _TEMPLATE)
    thinks = weights.chat_template and families.thinks(weights, family)
    return Parsers(None if problem else AUTO, AUTO if thinks else None, problem)
