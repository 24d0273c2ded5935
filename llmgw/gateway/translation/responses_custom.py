"""Takes a custom tool's input out of the arguments of the function that stands for it."""

import json
import re

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
_WHOLE_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
        | \\[^u]
        | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
        | \\u[dD][89abAB][0-9a-fA-F]{2} (?= [^\\] | \\[^u] | \\u.{4} )  # half of a pair, alone
        | \\u(?![dD][89abAB]) [0-9a-fA-F]{4}
        | \\u(?= [0-9a-fA-F]{0,3} [^0-9a-fA-F] )  # no escape at all
    )*+""",
    re.VERBOSE | re.DOTALL,
)
"""Stops at the closing quote, and before an escape or a surrogate pair that has come only in part."""
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[^u]", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class CustomInput:
    """Decodes `{"input": "…"}` as it comes, so that a long patch streams."""

    def __init__(self) -> None:
        self._unread = ""
        self._opened = False

    def feed(self, arguments: str) -> str:
        """What the input has gained."""
        self._unread += arguments
        if not self._opened:
            opening = _OPENING.match(self._unread, 0, _LONGEST_OPENING)
            if opening is None:
                return ""
            self._opened = True
            self._unread = self._unread[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        end = whole.end() if whole else 0
        text, self._unread = self._unread[:end], self._unread[end:]
        return _ESCAPES.sub(_unescape, text)

    def rest(self) -> str:
        """For arguments of another shape. The tool gets what the model wrote, and can tell it what is wrong."""
        if self._opened:
            return ""
        try:
            value = json.loads(self._unread)
        except (ValueError, RecursionError):
            return self._unread
        if isinstance(value, dict):
            value = next(iter(value.values())) if len(value) == 1 else value.get("input")
        return _encodable(value) if isinstance(value, str) else self._unread


def _unescape(escapes: re.Match[str]) -> str:
    try:
        return _encodable(json.loads(f'"{escapes[0]}"'))
    except ValueError:
        return escapes[0]


def _encodable(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)
