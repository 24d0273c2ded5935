"""What turns a model's raw output into tool calls and reasoning."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from llmgw.engines import arguments, chat_template, families
from llmgw.engines.families import Family
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.weights import Weights
from llmgw.util.errors import BadInput, did_you_mean

OFF = "none"
TOOL_FLAG = "--tool-call-parser"
REASONING_FLAG = "--reasoning-parser"
TEMPLATE_FLAG = "--chat-template"
_DEFAULTS_FLAG = "--default-chat-template-kwargs"

TURNED_OFF = "`tool_parser` is none; remove that line to turn tool calls on"


@dataclass(frozen=True)
class Parsers:
    """Names a model's tool and reasoning parsers, as its engine calls them."""

    tool: str | None = None
    reasoning: str | None = None
    no_tools: str | None = None
    """Why the model cannot call tools, and what would change that. None if it can, or if that is not known."""


def check_name(setting: str, name: str | None, known: Collection[str], engine: str, fix: str) -> None:
    if name not in (None, OFF, *known):
        near = did_you_mean(str(name), [*known, OFF])
        raise BadInput(f"`{setting}` is {name}, and {engine} has no parser of that name{near}; {fix}")


def is_described(weights: Weights) -> bool:
    """Whether pinning recorded enough to judge by. It cannot for a `shared:` path that the server does not see."""
    return bool(weights.classes or weights.chat_template or weights.mistral_format)


def template_problem(weights: Weights, family: Family, flag: str) -> str | None:
    """Why the model's own template keeps it from calling tools. `flag` is the engine's for another one."""
    template = weights.chat_template
    if not template:
        return f"it has no chat template; use the model's instruct version, or give one with {flag} in `args`"
    if family.name == "deepseek-r1-distil" and not chat_template.lists_tools(template):
        return (
            "it is distilled from DeepSeek-R1, without tool calls; use a model that was trained to call tools"
        )
    fix = f"give a template that does with {flag} in `args`"
    if family.may_hide_tools:
        if not chat_template.lists_tools(template):
            return f"its chat template does not show it the tools of a request; {fix}"
    elif not chat_template.mentions_tools(template) and not families.has_markers(template, family):
        return f"its chat template knows no tools; use a model that was trained to call them, or {fix}"
    return None


def with_model_args(spec: ModelSpec, engine: str, profile: Profile | None) -> Profile:
    """A profile with all of the operator's `args`. Given none, it is the model's first for this engine."""
    written = (each for each in spec.profiles if each.engine == engine)
    profile = profile or next(written, Profile())
    return profile.model_copy(update={"args": [*spec.args, *profile.args]})


@dataclass(frozen=True)
class Catalog:
    """The parsers of an engine that is told them by name, as vLLM and SGLang are."""

    title: str
    tool_parsers: Collection[str]
    reasoning_parsers: Collection[str]
    by_family: Mapping[str, tuple[str | None, str | None]]
    """The tool parser, and the reasoning parser for those of the family that reason."""
    assumes_thinking: Mapping[str, bool]
    """For the reasoning parsers that follow `enable_thinking`, what each makes of a request without it."""

    def choose(self, spec: ModelSpec, weights: Weights, profile: Profile) -> Parsers:
        """`args` come first, then the model's settings, then what its weights call for."""
        self._check(spec)
        if weights.task != "generate":
            return Parsers()
        usual = self._derive(weights, profile)
        tool = arguments.value_in(profile, TOOL_FLAG) or spec.tool_parser or usual.tool
        reasoning = arguments.value_in(profile, REASONING_FLAG) or spec.reasoning_parser or usual.reasoning
        if reasoning == OFF:
            reasoning = None
        if tool == OFF:
            return Parsers(None, reasoning, TURNED_OFF)
        if tool is None and usual.no_tools is None and is_described(weights):
            why = f"llmgw knows no parser in {self.title} for its tool calls; name one with `tool_parser`"
            return Parsers(None, reasoning, why)
        return Parsers(tool, reasoning, usual.no_tools)

    def args(self, chosen: Parsers, weights: Weights, profile: Profile) -> list[str]:
        """The flags for what `choose` gave, without those that the operator's `args` have."""
        line = []
        if chosen.tool and not arguments.has(profile, TOOL_FLAG):
            line += [TOOL_FLAG, chosen.tool]
        if chosen.reasoning and not arguments.has(profile, REASONING_FLAG):
            line += [REASONING_FLAG, chosen.reasoning]
        default = self._default_to_state(chosen.reasoning, weights)
        if default is not None and not arguments.has(profile, _DEFAULTS_FLAG):
            line += [_DEFAULTS_FLAG, json.dumps({"enable_thinking": default})]
        return line

    def _check(self, spec: ModelSpec) -> None:
        for setting, name, known, flag in (
            ("tool_parser", spec.tool_parser, self.tool_parsers, TOOL_FLAG),
            ("reasoning_parser", spec.reasoning_parser, self.reasoning_parsers, REASONING_FLAG),
        ):
            fix = f"for a plugin or another version of {self.title}, put `{flag} {name}` in `args` instead"
            check_name(setting, name, known, self.title, fix)

    def _derive(self, weights: Weights, profile: Profile) -> Parsers:
        if not is_described(weights):
            return Parsers()
        family = families.identify(weights)
        problem = None
        if not (families.is_built_in(weights, family) or arguments.has(profile, TEMPLATE_FLAG)):
            problem = template_problem(weights, family, TEMPLATE_FLAG)
            if not weights.chat_template:
                return Parsers(no_tools=problem)
        tool, reasoning = self.by_family[family.name]
        if not families.thinks(weights, family) or self._would_misread(reasoning, weights, profile):
            reasoning = None
        return Parsers(tool, reasoning, problem)

    def _default_to_state(self, parser: str | None, weights: Weights) -> bool | None:
        """The template's default for `enable_thinking`, where the parser would assume the opposite.

        Unstated, a parser that expects reasoning takes the whole answer for it.
        """
        assumed = self.assumes_thinking.get(parser or OFF)
        if assumed is None or families.is_built_in(weights, families.identify(weights)):
            return None
        default = chat_template.thinks_by_default(weights.chat_template or "")
        return None if default == assumed else default

    def _would_misread(self, parser: str | None, weights: Weights, profile: Profile) -> bool:
        """Whether the operator's own defaults for the template take the place of one that must be stated."""
        if not arguments.has(profile, _DEFAULTS_FLAG) or any(
            "enable_thinking" in arg for arg in profile.args
        ):
            return False
        return self._default_to_state(parser, weights) is not None
