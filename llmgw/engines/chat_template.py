"""What a chat template says about tools and thinking.

It is read as text and never rendered, because it is a program by whoever published the model.
"""

import re

_SWITCH = "enable_thinking"
_BLANK = r"(?:\\n|\s){0,8}"
"""A template writes a new line as itself, or as an escape in a string."""

_DEFAULTS = (
    (rf"{_SWITCH} ?\| ?default\(false|{_SWITCH} is defined else false|set {_SWITCH} ?= ?false", False),
    (rf"{_SWITCH} ?\| ?default\(true|{_SWITCH} is defined else true|{_SWITCH} ?= ?true", True),
    (rf"{_SWITCH} is (undefined|not defined) or|not {_SWITCH} is defined or", True),
    (r"thinking_option is not defined -?%\} ?\{%-? set thinking_option = 'on'", True),
    (rf"{_SWITCH} (is|==) true", False),
    (rf"{_SWITCH} (is|==) false|{_SWITCH} is not false|{_SWITCH} is defined and not {_SWITCH}", True),
    (rf"(if|and|or|not) {_SWITCH}", False),
)
"""Ways to test the switch, the most telling first, and what each makes of a request that does not set it."""


def mentions_tools(template: str) -> bool:
    return re.search(r"tools\b|tool_call", template, re.IGNORECASE) is not None


def lists_tools(template: str) -> bool:
    """Whether it reads the variable `tools`, and so can tell the model what there is to call."""
    return re.search(r"(\bif|\bin|\bnot|\band|\bor|=|\{\{-?)\s*tools\b", template) is not None


def thinks_by_default(template: str) -> bool | None:
    """What holds for a request without `enable_thinking`. None if the template has no such switch."""
    text = " ".join(template.lower().split())
    return next((default for pattern, default in _DEFAULTS if re.search(pattern, text)), None)


def asks_for_thinking(template: str) -> bool:
    """Whether the model's turn begins with `<think>`, always or by the switch."""
    if "/no_think" in template:
        return False  # The prompt's own words turn it off, and no parser looks at those.
    if thinks_by_default(template) is not None:
        return "<think>" in template
    start = _start_of_turn(template)
    return "<think>" in start and "</think>" not in start


def skips_thinking(template: str) -> bool:
    """Whether the model's turn always begins with an empty thought, as that of a classifier does."""
    start = _start_of_turn(template)
    closed = re.search(f"assistant{_BLANK}<think>{_BLANK}</think>", start)
    return closed is not None and start.count("<think>") == 1 and "thinking" not in template


def reads_past_thinking(template: str) -> bool:
    """Whether it handles reasoning in earlier turns. Many models that never reason have inherited such a template."""
    return "reasoning_content" in template or "split(" in template


def _start_of_turn(template: str) -> str:
    """The part that prompts the model's answer, or all of it where no condition sets that part off."""
    return template.rpartition("add_generation_prompt")[2]
