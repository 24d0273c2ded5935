"""The argument of `keys revoke` and `tokens revoke`, which may be a secret."""

import sys

from llmgw.util.errors import BadInput
from llmgw.util.text import decode

LONGEST = 1000
SETTINGS = {"ignore_unknown_options": True}
"""Click's own errors would quote a secret that starts with a dash."""


def one_of(given: list[str]) -> str:
    """The argument is declared as a list, since Click would quote a second one in its error."""
    if len(given) > 1:
        raise BadInput("give one name, prefix or value at a time, and only the options that --help lists")
    text = decode(sys.stdin.buffer.read(4 * LONGEST + 8)) if given == ["-"] else given[0]
    if len(text.encode(errors="replace")) > LONGEST:
        raise BadInput("that text is too long for one name, prefix or value; give only that")
    if not text.strip():
        raise BadInput("the name, prefix or value is empty")
    return text.strip()
