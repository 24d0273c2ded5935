"""Reads from an engine's log why it failed, what the fix is, and whether another try can succeed.

Viewers may read the result but not the log, so it holds no prompt and no value of an argument.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from llmgw.proto.runner import LOG_TAIL_CHARS, FailureKind

LONGEST_LINE = 2000
LONGEST_CAUSE = 500
_COLOR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class KnownFailure:
    """A failure that llmgw has a fix for."""

    pattern: str
    """Searched for in each error. What it matches is shown, so it should take in the figures and little else."""
    fix: str
    kind: FailureKind
    says: str = r"\g<0>"
    """What to show instead, where the match is unclear or holds a value. It may name the pattern's groups."""
    while_serving: bool = False
    """It can also end an engine that has taken requests. Such a pattern must not match free text."""


@dataclass(frozen=True)
class Run:
    """One run of an engine, which has ended."""

    lines: Sequence[str]
    exit_code: int
    served: bool
    """It got as far as taking requests, so its log may quote them."""


@dataclass(frozen=True)
class Error:
    """An error that the engine logged on its way down."""

    name: str
    """What sort it is, such as `ValueError`. This never quotes a request."""
    text: str
    last_line: int


class Failures(Protocol):
    """How to read one engine's log."""

    KNOWN: tuple[KnownFailure, ...]

    def errors(self, run: Run) -> list[Error]:
        """Those that ended the run, in the order logged. Warnings and errors that it survived are left out."""


@dataclass(frozen=True)
class Diagnosis:
    """Says why an engine failed, how to fix that, and where another try can succeed."""

    log_tail: str
    """It ends with the cause, if one was found."""
    cause: str = ""
    fix: str = ""
    """Empty for an unknown failure."""
    kind: FailureKind = "transient"


def diagnose(
    failures: Failures,
    log: str,
    command: Sequence[str],
    *,
    exit_code: int,
    served: bool,
    private: bool = False,
) -> Diagnosis:
    """A known failure comes before an unknown error, and either before the loss of another rank.

    An unknown error is named and not quoted if the engine has `served`, or if its log is `private` for another reason.
    """
    lines = [line[:LONGEST_LINE] for line in _COLOR.sub("", log).split("\n")]
    known = [each for each in failures.KNOWN if each.while_serving or not served]
    recognized, unknown, lost_peers = [], [], []
    for error in failures.errors(Run(lines, exit_code, served)):
        tail = "\n".join([*lines[: error.last_line + 1][-LOG_TAIL_CHARS:], ""])[-LOG_TAIL_CHARS:]
        if found := _recognize(error, known, tail):
            if found.kind == "peer":
                lost_peers.append(found)
            else:
                recognized.append(found)
        # What follows the loss of a rank is only its consequence.
        elif not lost_peers:
            cause = error.name if served or private else _without_values(error.text, command)
            unknown.append(Diagnosis(tail, _shorten(cause)))
    return [*recognized, *unknown, *lost_peers, Diagnosis(log[-LOG_TAIL_CHARS:])][0]


def _recognize(error: Error, known: Sequence[KnownFailure], tail: str) -> Diagnosis | None:
    for failure in known:
        if match := re.search(failure.pattern, error.text):
            return Diagnosis(tail, _shorten(match.expand(failure.says)), failure.fix, failure.kind)
    return None


def _shorten(text: str) -> str:
    text = text.rstrip(". ")
    return text if len(text) <= LONGEST_CAUSE else text[:LONGEST_CAUSE] + "…"


def _without_values(text: str, command: Sequence[str]) -> str:
    """Puts the name of each flag in the place of its value."""
    flags = {value: flag for flag, value in _values(command) if len(value) > 2}
    if not flags:
        return text
    values = "|".join(map(re.escape, sorted(flags, key=len, reverse=True)))
    return re.sub(rf"(?<![\w-])(?:{values})(?![\w-])", lambda match: f"<{flags[match[0]]}>", text)


def _values(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each value with its flag. An engine may quote only a part: a string in JSON, or an item of a list."""
    flag = None
    for argument in command:
        value = argument
        if re.match(r"--?[A-Za-z]", argument):
            flag, _, value = argument.partition("=")
        if flag is None:
            continue
        yield flag, " ".join(value.split())
        is_json = value.startswith(("{", "["))
        parts = re.findall(r'"([^"]*)"\s*[,}\]]', value) if is_json else re.split(r"[,=:@]", value)
        for part in parts:
            yield flag, part


# Fixes that several engines share.
CORRECT_ARGS = "correct or remove it in `args`"
NEWER_ENGINE = "choose a newer version under `engines` in server.yaml, or another `engine`"
SHORTER_CONTEXT = "lower `context` to the model's limit, or remove it"
MORE_MEMORY = "lower `context` or `slots`, or give the profile more `gpus` or a larger `gpu_memory`"
MORE_HOST_MEMORY = (
    "free memory on the node, or raise the profile's `memory` so that it gets a node with enough"
)
OTHER_GPU = "name a newer `gpu_class` in the profile, or choose a `source` in another precision"
FREE_THE_GPU = (
    "end the other programs on the GPU (`nvidia-smi` lists them), or ask for less with `gpu_memory`"
)
SOUND_WEIGHTS = "check that the files of `source` are whole and belong together"
CHECK_THE_GPU = "if it happens again, run `llmgw doctor` on the node and look for an Xid in `dmesg`"
