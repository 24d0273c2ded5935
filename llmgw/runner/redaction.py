"""Keeps the values of a model's `env` out of the engine's log."""

import json
import os
import re
from collections.abc import Iterator, Mapping

LONG = 8
"""A value of this many characters is hidden everywhere. Hiding every `1` or `INFO` would ruin the log."""
LONG_FOR_A_CREDENTIAL = 4
_CREDENTIAL = re.compile(r"TOKEN(?!S|IZER)|KEY|SECRET|PASS|CREDENTIAL|AUTH", re.IGNORECASE)
_ASSIGNMENTS = ("{name}=", "{name}: ", "{name}='", '{name}="', "'{name}': '", '"{name}": "')


def _replacements(name: str, value: str) -> Iterator[tuple[str, str]]:
    """Each way in which an engine may print the value, and what the log gets instead."""
    hidden = f"${{{name}}}"
    long = LONG_FOR_A_CREDENTIAL if _CREDENTIAL.search(name) else LONG
    if len(value) >= long:
        # Its lines too, since a logger puts its prefix before each.
        lines = [line for line in value.splitlines() if len(line.strip()) >= long]
        for form in (value, repr(value)[1:-1], json.dumps(value)[1:-1], *lines):
            yield form, hidden
    elif value:
        for assignment in _ASSIGNMENTS:
            before = assignment.format(name=name)
            yield before + value, before + hidden


class Redactor:
    """Replaces each secret in a stream with `${NAME}`, wherever the stream is cut into reads."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._replacements = {
            os.fsencode(form): os.fsencode(hidden)
            for name, value in secrets.items()
            for form, hidden in _replacements(name, value)
        }
        self._forms = sorted(self._replacements, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Returns what is safe to log. An end that could be the start of a secret waits for the next read."""
        if not self._forms:
            return data
        data, safe, position = self._held + data, bytearray(), 0
        undecided = self._undecided_from(data, 0)
        while (match := self._pattern.search(data, position)) and match.start() < undecided:
            safe += data[position : match.start()] + self._replacements[match[0]]
            position = match.end()
            if position > undecided:
                undecided = self._undecided_from(data, position)
        self._held = data[undecided:]
        return bytes(safe) + data[position:undecided]

    def finish(self) -> bytes:
        """Returns what still waits when the stream ends. It may be most of a secret."""
        held, self._held = self._held, b""
        return held if len(held) < LONG_FOR_A_CREDENTIAL and held not in self._replacements else b"${...}"

    def _undecided_from(self, data: bytes, position: int) -> int:
        for start in range(max(position, len(data) - len(self._forms[0]) + 1), len(data)):
            rest = data[start:]
            if any(len(form) > len(rest) and form.startswith(rest) for form in self._forms):
                return start
        return len(data)
