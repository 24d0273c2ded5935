"""Finds the errors that ended an engine written in Python, among all that its processes logged."""

import re

from llmgw.engines.failures import Error, Run

MESSAGE_LINES = 8
NEAR_THE_END = 40
"""In lines. An error that ends the main process is followed only by what is logged at exit."""

_HEADER = "Traceback (most recent call last):"
_HANDLING = "During handling of the above exception"
_CHAINED = (_HANDLING, "The above exception was the direct cause")
_EXCEPTION = re.compile(r"(?:\w+\.)*([A-Z]\w{0,60})(?:$|: (.*))")
_USAGE = re.compile(r"\S+(?: \S+){0,3}: error: (.*)")
_USAGE_EXIT_CODE = 2
_COMPILER = re.compile(r"\S+:\d+:\d+: (fatal error: .*)")
_ABORT = re.compile(r" +what\(\): +(.*)")
_RANK = re.compile(r"\[rank\d+\]: ?")
_QUIET = ("DEBUG", "INFO", "WARNING")


def errors(run: Run, prefix: re.Pattern[str], fatal: re.Pattern[str]) -> list[Error]:
    """`prefix` matches what the logger puts before a line, and `fatal` the line that announces a worker's end."""
    lines = [_split(line, prefix) for line in run.lines]
    texts = [text for _, text in lines]
    found = _exceptions(lines, _start_of_the_end(run, texts, fatal))
    if run.served:
        return found
    if any("CalledProcessError" in error.text for error in found):
        # The exception gives only a command. The compiler that it ran said why, some lines before.
        return _matching(_COMPILER, "a compiler's error", texts) + found
    if run.exit_code == _USAGE_EXIT_CODE:
        return _matching(_USAGE, "a bad argument", texts)[-1:] or found
    return found


def _matching(pattern: re.Pattern[str], name: str, texts: list[str]) -> list[Error]:
    return [Error(name, match[1], n) for n, text in enumerate(texts) if (match := pattern.match(text))]


def _exceptions(lines: list[tuple[str, str]], start: int) -> list[Error]:
    found: list[Error] = []
    in_traceback = False
    for number in range(start, len(lines)):
        text = lines[number][1]
        if text.endswith(_HEADER):
            in_traceback = True
        elif in_traceback and (match := _EXCEPTION.match(text)):
            in_traceback = False
            more = _rest_of_message(lines, number)
            message = " ".join(" ".join([text[match.start(1) :], *more]).split())
            # Pydantic ends its errors with the input, which holds the arguments' values.
            found.append(Error(match[1], message.partition(" [type=")[0], number + len(more)))
        elif text.startswith(_HANDLING) and found and found[-1].name == "KeyError":
            # A failed look-up, which the next error puts into words.
            found.pop()
        elif match := _ABORT.match(text):
            found.append(Error("a C++ exception", match[1], number))
    return found


def _split(line: str, prefix: re.Pattern[str]) -> tuple[str, str]:
    """The prefix and the text. Text that was logged below the level ERROR is dropped."""
    match = prefix.match(line)
    head = match[0] if match else ""
    if any(level in head for level in _QUIET):
        return head, ""
    text = line[len(head) :].rstrip()
    rank = _RANK.match(text)
    return head, text[rank.end() :] if rank else text


def _start_of_the_end(run: Run, texts: list[str], fatal: re.Pattern[str]) -> int:
    """The line from which errors count. The engine survived those before it."""
    for number, line in enumerate(run.lines):
        if fatal.match(line) or _ABORT.match(texts[number]):
            return number
    if run.served or run.exit_code <= 0:
        return len(texts)
    # The main process ended by itself, with its last chain of tracebacks.
    start = len(texts)
    for number in reversed(range(len(texts))):
        if texts[number].endswith(_HEADER):
            start = number
            if not any(each.startswith(_CHAINED) for each in texts[max(number - 2, 0) : number]):
                break
    frames = [number for number in range(start, len(texts)) if texts[number].startswith('  File "')]
    return start if frames and len(texts) - frames[-1] <= NEAR_THE_END else len(texts)


def _rest_of_message(lines: list[tuple[str, str]], number: int) -> list[str]:
    rest = []
    for head, text in lines[number + 1 : number + MESSAGE_LINES]:
        if head != lines[number][0] or text.endswith(_HEADER) or text.startswith((*_CHAINED, "Process ")):
            break
        rest.append(text)
    while rest and not rest[-1]:
        rest.pop()
    return rest
