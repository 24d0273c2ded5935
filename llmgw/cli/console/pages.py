"""Screens about one thing, kept current: its details, or its log."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import RichLog, Static

from llmgw.cli.client import segment
from llmgw.cli.console import text
from llmgw.cli.console.fleet import Row
from llmgw.cli.console.link import Json, Link
from llmgw.cli.output import one_line, sanitize
from llmgw.cli.placement_text import rejection
from llmgw.cli.progress import amount, flatten, status
from llmgw.util.errors import LlmgwError, NotFound
from llmgw.util.readable import format_moment

KEPT_LINES = 5000
LONGEST_LINE = 4000
_PATIENCE = 6.0


class Page(ModalScreen[None]):
    """A full screen about one thing, which reads it again and again and says when that fails."""

    DEFAULT_CSS = """
    Page { background: $background; }
    Page #title, Page #keys { background: $panel; padding: 0 1; }
    Page #note { display: none; padding: 0 1; max-height: 4; }
    Page VerticalScroll, Page RichLog, Page RichLog:focus {
        height: 1fr; padding: 0 1; scrollbar-size-vertical: 1; background: $background; overflow-x: hidden;
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss")]

    def __init__(self, link: Link, title: str, every: float) -> None:
        super().__init__()
        self.link, self._heading, self._every = link, title, every

    def compose(self) -> ComposeResult:
        yield Static(Text(one_line(self._heading), "bold"), id="title")
        yield Static(id="note")
        yield from self.body()
        yield Static(text.hints([("↑↓", "scroll"), ("end", "to the end"), ("esc", "back")]), id="keys")

    def body(self) -> ComposeResult:
        raise NotImplementedError

    async def read(self) -> list[str]:
        """Brings the body up to date, and gives whatever the reader should be warned of."""
        raise NotImplementedError

    def on_mount(self) -> None:
        self.call_after_refresh(lambda: self.run_worker(self._follow()))

    def _warn(self, notes: list[str]) -> None:
        note = self.query_one("#note", Static)
        note.update(text.prose(notes, "warn"))
        note.display = bool(notes)

    async def _follow(self) -> None:
        while True:
            late = self.set_timer(_PATIENCE, lambda: self._warn(["STALE: the server is slow to answer"]))
            try:
                self._warn(await self.read())
            except LlmgwError as error:
                self._warn([f"STALE: {error}"])
            finally:
                late.stop()
            await asyncio.sleep(self._every)


class Details(Page):
    """All of a row, with its events, its placement or its progress."""

    def __init__(self, link: Link, row: Row, latest: Callable[[], Row | None], every: float) -> None:
        super().__init__(link, row.name, every)
        self._row, self._latest = row, latest

    def body(self) -> ComposeResult:
        with VerticalScroll():
            yield Static(text.prose(self._row.about), id="about")

    async def read(self) -> list[str]:
        more = await self._more(self._row)
        self._row = (latest := self._latest()) or self._row
        self.query_one("#about", Static).update(text.prose([*self._row.about, *more]))
        return [] if latest else [f"{self._row.name} is no longer listed"]

    async def _more(self, row: Row) -> list[str]:
        if row.kind == "operation":
            steps = ["", *_progress(await self.link.get(f"/operations/{segment(row.name)}"))]
            if row.item["kind"] == "UpgradeNodes":
                steps += ["", *map(_upgrade_of, (await self.link.get("/upgrade"))["nodes"])]
            return steps
        lines = []
        if row.kind == "model" and not row.item["endpoints"]:
            with suppress(NotFound):
                lines += ["", *_placement(await self.link.get(f"/placement/{segment(row.name)}"))]
        model = row.item.get("model", row.name) if row.kind in ("model", "replica") else None
        node = row.name if row.kind in ("node", "member", "machine") else None
        # Asked for any row, so that the page notices when the server is away.
        events = await self.link.get("/events", model=model, node=node, limit=20 if model or node else 1)
        if events and (model or node):
            lines += ["", "Events, newest first:"]
            lines += [
                one_line(f"{format_moment(e['at'])}  {e['author']}  {e['what']}") for e in reversed(events)
            ]
        return lines


def _progress(operation: Json) -> Iterator[str]:
    for depth, each in flatten([operation]):
        yield "  " * depth + one_line(f"{each['id']}: {status(each, depth)}")
        if each["state"] == "running" and (transfer := each["transfer"]):
            yield "  " * (depth + 1) + one_line(f"{transfer['what']} {amount(transfer)}")


def _upgrade_of(stop: Json) -> str:
    releases = " to ".join(filter(None, (stop["was"], stop["to"])))
    return one_line(f"{stop['node']}: {stop['state']}; {releases}; {stop['detail']}".removesuffix("; "))


def _placement(explanation: Json) -> Iterator[str]:
    yield f"{len(explanation['placed'])} placed, {explanation['wanted']} wanted"
    for first in explanation["unplaced"][:1]:
        yield (
            "Room for the next comes once others have stopped:"
            if first["waits"]
            else "No place for the next:"
        )
        for each in first["rejections"]:
            yield "  " + rejection(each)
        if not first["rejections"]:
            yield "  there are no nodes"


class Logs(Page):
    """The tail of a replica's log, or of those of all a model's replicas."""

    def __init__(self, link: Link, target: str, every: float) -> None:
        super().__init__(link, f"Log of {target}", every)
        self._target = target
        self._offsets: dict[str, int] = {}
        self._unfinished: dict[str, str] = {}

    def body(self) -> ComposeResult:
        yield RichLog(max_lines=KEPT_LINES, wrap=True, min_width=20)

    async def read(self) -> list[str]:
        chunks = await self.link.post("/logs", {"target": self._target, "offsets": dict(self._offsets)})
        log = self.query_one(RichLog)
        lines = [line for chunk in chunks if not chunk["error"] for line in self._lines(chunk)]
        if lines:
            # Whoever has scrolled back is reading, and is left there.
            log.write(text.prose(lines[-KEPT_LINES:]), scroll_end=log.is_vertical_scroll_end)
        errors = [f"{chunk['replica']}: {chunk['error']}" for chunk in chunks if chunk["error"]]
        return errors if chunks else [f"{self._target} has no replica, so there is no log yet."]

    def _lines(self, chunk: Json) -> list[str]:
        """A line that is cut waits one read for its end, so that those of several replicas do not mix."""
        replica = chunk["replica"]
        self._offsets[replica] = chunk["offset"]
        whole = self._unfinished.pop(replica, "") + chunk["text"]
        if chunk["text"] and len(whole.rpartition("\n")[2]) < LONGEST_LINE:
            whole, newline, self._unfinished[replica] = whole.rpartition("\n")
            whole += newline
        prefix = "" if replica == self._target else f"{one_line(replica)} | "
        return [
            prefix + (line if len(line) <= LONGEST_LINE else line[:LONGEST_LINE] + "…")
            for line in sanitize(whole).splitlines()
        ]
