"""The engines' logs."""

import time
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.follow import until_answered
from llmgw.cli.output import one_line, sanitize, say, show, show_json
from llmgw.cli.session import Session, command
from llmgw.util.errors import Unavailable

POLL = 0.5
LONGEST_LINE = 2**16


class _Lines:
    """Prints whole lines, so that those of several replicas do not run into each other."""

    def __init__(self, target: str) -> None:
        self.target = target
        self.unfinished: dict[str, str] = {}

    def add(self, replica: str, text: str) -> None:
        whole, newline, rest = (self.unfinished.pop(replica, "") + text).rpartition("\n")
        self._print(replica, whole + newline)
        if len(rest) > LONGEST_LINE:
            self._print(replica, rest)
        else:
            self.unfinished[replica] = rest

    def finish(self) -> None:
        for replica, rest in self.unfinished.items():
            self._print(replica, rest)

    def _print(self, replica: str, text: str) -> None:
        prefix = "" if replica == self.target else f"{one_line(replica)} | "
        if lines := sanitize(text).splitlines():
            show("\n".join(prefix + line for line in lines))


def _keep_reading(client: Admin, target: str, chunks: list[dict[str, Any]], lines: _Lines | None) -> None:
    offsets: dict[str, int] = {}
    errors: dict[str, str | None] = {}
    while True:
        for chunk in chunks:
            replica, error = chunk["replica"], chunk["error"]
            if error and error != errors.get(replica):
                say(f"{replica}: {error}")
            errors[replica] = error
            if error:
                continue
            offsets[replica] = chunk["offset"]
            if lines:
                lines.add(replica, chunk["text"])
            elif chunk["text"]:
                show_json(chunk, indent=None)
        time.sleep(POLL)
        chunks = until_answered(
            client, lambda: client.post("/logs", {"target": target, "offsets": offsets}), POLL
        )


@command()
def logs(
    session: Session,
    target: Annotated[
        str, typer.Argument(metavar="MODEL|REPLICA", help="A model stands for all its replicas.")
    ],
    keep_reading: Annotated[bool, typer.Option("-f", "--follow", help="Go on until Ctrl-C.")] = False,
) -> None:
    """Show the end of the engines' logs, and all that is kept of a failed replica's."""
    client = session.client
    chunks = client.post("/logs", {"target": target, "offsets": {}})
    lines = _Lines(target)
    if not chunks:
        say(f"{target} has no replica, so there is no log yet.")
    if keep_reading:
        try:
            _keep_reading(client, target, chunks, None if session.as_json else lines)
        finally:
            lines.finish()
        return
    if session.as_json:
        show_json(chunks)
    else:
        for chunk in chunks:
            lines.add(chunk["replica"], chunk["text"])
        lines.finish()
    if errors := [f"{chunk['replica']}: {chunk['error']}" for chunk in chunks if chunk["error"]]:
        raise Unavailable("\n".join(errors))
