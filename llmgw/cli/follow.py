"""Watching operations until they end. All of it goes to stderr."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from llmgw.cli.backup import mention_restore
from llmgw.cli.client import Admin, segment
from llmgw.cli.output import one_line, sanitize, say
from llmgw.cli.progress import Draw, View, amount, flatten, shown_state, status
from llmgw.util.errors import Refused, Unavailable
from llmgw.util.readable import format_duration

if TYPE_CHECKING:
    from llmgw.proto.files import OnTransfer, Transfer

POLL = 0.25
PATIENCE = 300.0
"""How long the server may stay away. Without a limit, a script would wait for ever on one that is gone."""


class _Lines:
    """A line for each new step, and for each tenth of a transfer (each doubling, if its size is unknown)."""

    def __init__(self) -> None:
        self.steps: dict[str, tuple[str, str]] = {}
        self.marks: dict[tuple[str, str], int] = {}

    def __call__(self, views: list[View]) -> None:
        for depth, view in flatten(views):
            start, step = f"{'  ' * depth}{one_line(view['id'])}: ", (view["state"], view["step"])
            if self.steps.get(view["id"]) != step:
                self.steps[view["id"]] = step
                say(start + sanitize(status(view, depth)).strip().replace("\n", "\n" + "  " * (depth + 2)))
            if view["state"] == "running" and (transfer := view.get("transfer")):
                done, total, key = transfer["done"], transfer.get("total"), (view["id"], transfer["what"])
                mark = done * 10 // total if total else (done >> 20).bit_length()
                if self.marks.get(key) != mark:
                    self.marks[key] = mark
                    say(f"{start}{one_line(transfer['what'])} {amount(transfer)}".rstrip())


def _display(plain: bool) -> AbstractContextManager[Draw]:
    if plain or not sys.stderr.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return nullcontext(_Lines())
    from llmgw.cli.bars import bars

    return bars()


@contextmanager
def transfers(name: str, *, plain: bool) -> Iterator["OnTransfer"]:
    """Shows the progress of work that this process does itself, in the same way. Silent if there is none."""
    with _display(plain) as draw:

        def tell(transfer: "Transfer") -> None:
            draw([{"id": name, "state": "running", "step": "fetching", "transfer": transfer.model_dump()}])

        yield tell
        draw([])


def how_to_attach(admin: Admin, operation_ids: Iterable[str]) -> str:
    commands = (shlex.join(["llmgw", "ctl", "operations", each, *admin.flags]) for each in operation_ids)
    return " and ".join(f"`{command}`" for command in commands)


def _say_server_is_away(admin: Admin) -> None:
    say(f"waiting for the server at {admin.base_url} to come back")


def until_answered(admin: Admin, ask: Callable[[], Any], every: float) -> Any:
    """For `--follow`, which outlasts a server's restart."""
    with suppress(Unavailable):
        return ask()
    _say_server_is_away(admin)
    while True:
        time.sleep(every)
        with suppress(Unavailable):
            return ask()


def _say_notes(views: Iterable[View], seen: set[tuple[str, str]]) -> None:
    for view in views:
        for note in view.get("notes", []):
            if (view["id"], note) not in seen:
                seen.add((view["id"], note))
                say(one_line(f"{view['id']}: {note}"))


def follow(
    admin: Admin,
    operation_ids: list[str],
    *,
    plain: bool,
    check: Callable[[], None] | None = None,
    goes_on: bool = True,
    pause_for: Callable[[View], bool] = lambda _: False,
    notes_seen: set[tuple[str, str]] | None = None,
) -> list[View]:
    """Gives the last view of each operation once all have ended, whether done or failed.

    `check` is called before each poll, and stops the wait by raising. Ctrl-C is passed on, after saying how
    to re-attach if the work `goes_on`. It returns early for a view that `pause_for` picks; a caller that
    then follows on passes the same `notes_seen`.
    """
    views: dict[str, View] = {}
    waiting = list(dict.fromkeys(operation_ids))
    away_since: float | None = None
    seen = set() if notes_seen is None else notes_seen
    try:
        mention_restore(admin)
        with _display(plain) as draw:
            while waiting:
                if check:
                    check()
                try:
                    for each in waiting:
                        views[each] = admin.get(f"/operations/{segment(each)}")
                except Unavailable as error:
                    if away_since is None:
                        away_since = time.monotonic()
                        _say_server_is_away(admin)
                    if time.monotonic() - away_since > PATIENCE:
                        raise Unavailable(
                            f"gave up after {format_duration(PATIENCE)}: {error}. "
                            f"Once it is back, re-attach with {how_to_attach(admin, waiting)}"
                        ) from None
                else:
                    away_since = None
                    _say_notes(views.values(), seen)
                    draw(list(views.values()))
                    if any(map(pause_for, views.values())):
                        break
                    waiting = [each for each in waiting if views[each]["state"] == "running"]
                if waiting:
                    time.sleep(POLL)
    except KeyboardInterrupt:
        if goes_on and waiting:
            say(f"The work goes on. Re-attach with {how_to_attach(admin, waiting)}")
        raise
    return [views[each] for each in operation_ids]


def refuse_failed(views: list[View]) -> None:
    if failed := [view for view in views if view["state"] == "failed"]:
        raise Refused("\n".join(f"{view['id']} {shown_state(view)}: {view['step']}" for view in failed))


def wait_for(admin: Admin, operation_ids: list[str], *, plain: bool, no_wait: bool) -> None:
    """What a command does once it has started operations."""
    started = [each for each in dict.fromkeys(operation_ids) if each]
    if started and no_wait:
        say(f"Follow it with {how_to_attach(admin, started)}")
    elif started:
        refuse_failed(follow(admin, started, plain=plain))
