"""Token counts, as each API gives them."""

import re
from contextlib import suppress

import msgspec

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
WINDOW = 16 * 1024
"""Of an answer that is too large to hold, this much of each end is searched for its usage."""
FLAT_OBJECT = rb"\{(?:[^{}]++|\{[^{}]*+\})*+\}"
"""An object of numbers, and of objects of numbers."""

# Inside a JSON string quotes are escaped, so a model's own words cannot match.
_USAGE = re.compile(rb'"usage"\s*:\s*(%b)' % FLAT_OBJECT)


class _Details(msgspec.Struct, gc=False):
    """The parts of a prompt's or an answer's tokens."""

    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    """Reads an answer's token counts, under any API's names for them."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    input_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None

    @property
    def prompt(self) -> int:
        if self.prompt_tokens:
            return self.prompt_tokens
        # Anthropic's input_tokens leaves out what was cached, and a ranking may give only a total.
        cached = (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        given = (self.input_tokens or 0) + cached
        return given or max((self.total_tokens or 0) - self.completion, 0)

    @property
    def completion(self) -> int:
        return self.completion_tokens or self.output_tokens or 0

    @property
    def cached(self) -> int:
        """The part of `prompt` that the engine did not have to compute."""
        details = self.prompt_tokens_details or self.input_tokens_details
        return (details.cached_tokens if details else self.cache_read_input_tokens) or 0

    @property
    def reasoning(self) -> int:
        details = self.completion_tokens_details
        return (details and details.reasoning_tokens) or 0


def is_json(text: bytes) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except UNREADABLE:
        return False
    return True


def usage_within(part: bytes) -> Usage | None:
    for found in reversed(_USAGE.findall(part)):
        with suppress(*UNREADABLE):
            return msgspec.json.decode(found, type=Usage)
    return None
