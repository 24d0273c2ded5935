"""The main screen: tabs, what is wrong, one view's table, and the row under the cursor."""

import asyncio
import os
import time
from typing import ClassVar

from rich.text import Text
from textual import events, on
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Static

from llmgw.cli.console import text
from llmgw.cli.console.actions import ACTIONS
from llmgw.cli.console.dialog import Dialog
from llmgw.cli.console.fleet import Fleet, look
from llmgw.cli.console.link import Link
from llmgw.cli.console.pages import Details, Logs
from llmgw.cli.console.table import Table
from llmgw.cli.console.views import SEVERITY_TONES, VIEWS
from llmgw.cli.output import ago
from llmgw.util.errors import LlmgwError
from llmgw.util.readable import count
from llmgw.util.tasks import pause

EVERY = 2.0
STALE_AFTER = 10.0
_PROBLEMS_SHOWN = 3
_EVERYWHERE = [("1-5", "views"), ("n", "next problem"), ("/", "filter"), ("enter", "details"), ("q", "quit")]


def _end_without_terminal() -> None:
    """Where no SIGHUP comes, as under `setsid`, Textual would spin for ever on a terminal that has gone."""
    if not os.isatty(0):
        os._exit(1)


class Tab(Static):
    """A view's name in the top line, which a click opens."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    async def on_click(self) -> None:
        await self.app.run_action(f"view({self.index})")


class Console(App[None]):
    """The application: it keeps asking the server, and hands the keys to the view that is shown."""

    TITLE = "llmgw"
    ENABLE_COMMAND_PALETTE = False
    CSS = """
    #tabs { height: 1; background: $panel; }
    Tab { width: auto; padding: 0 1; }
    Tab.current { background: $background; text-style: bold underline; }
    #address { width: 1fr; text-align: right; padding-right: 1; }
    #tabs Static, #problems, #summary { text-wrap: nowrap; text-overflow: ellipsis; }
    #stale { background: $error 40%; padding: 0 1; max-height: 3; }
    #problems { border-bottom: solid $panel; }
    #summary { height: 5; border-top: solid $panel; padding: 0 1; }
    #hints { background: $panel; padding: 0 1; }
    Table.stale { text-opacity: 60%; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(index + 1), f"view({index})") for index in range(len(VIEWS))),
        *(Binding(key, f"act('{key}')") for key in [*ACTIONS, "t"]),
        Binding("right", "turn(1)"),
        Binding("left", "turn(-1)"),
        Binding("n", "next_problem"),
        Binding("slash", "filter"),
        Binding("escape", "unfilter"),
        Binding("enter", "details"),
        Binding("q", "quit"),
    ]

    def __init__(self, link: Link, every: float = EVERY, stale_after: float = STALE_AFTER) -> None:
        super().__init__()
        self.link, self._every, self._stale_after = link, every, stale_after
        self.fleet: Fleet | None = None
        self.tables = [Table(view) for view in VIEWS]
        self.table = self.tables[0]
        self._error = ""
        self._wanted = asyncio.Event()
        self._tabs = [Tab(index) for index in range(len(VIEWS))]
        self._parts = {name: Static(id=name) for name in ("address", "stale", "problems", "summary", "hints")}
        self._drawn: dict[Static, Text] = {}
        self._filter = Input(placeholder="words to look for; enter keeps them, esc clears", compact=True)

    def compose(self) -> ComposeResult:
        yield Horizontal(*self._tabs, self._parts["address"], id="tabs")
        yield from (self._parts["stale"], self._parts["problems"], self._filter, *self.tables)
        yield from (self._parts["summary"], self._parts["hints"])

    def on_mount(self) -> None:
        self.action_view(0)
        self.run_worker(self._follow())
        # A server that hangs gives no error to redraw on.
        self.set_interval(min(1.0, self._every), self._draw_staleness)
        if not self.is_headless:
            self.set_interval(1.0, _end_without_terminal)

    async def _follow(self) -> None:
        while True:
            try:
                self.fleet, self._error = await look(self.link), ""
            except LlmgwError as error:
                self._error = str(error)
            else:
                for table in self.tables:
                    table.fill(list(table.view.rows(self.fleet)))
            self._draw()
            await pause(self._wanted, self._every)

    def _put(self, part: Static, content: Text) -> None:
        """Only what changed, since each update lays the screen out again."""
        if self._drawn.get(part) != content:
            self._drawn[part] = content
            part.update(content)

    @on(Table.Moved)
    def _draw(self) -> None:
        for tab, table in zip(self._tabs, self.tables, strict=True):
            label = Text(f"{tab.index + 1} {table.view.name}")
            if tones := [row.tone for row in table.every if row.in_trouble]:
                label += Text(" ") + text.line(f"({len(tones)})", "bad" if "bad" in tones else "warn")
            self._put(tab, label)
            tab.set_class(table is self.table, "current")
        self._put(self._parts["address"], text.line(self.link.address.removeprefix("http://"), "quiet"))
        self._put(
            self._parts["summary"],
            Text("\n").join(map(text.line, row.about if (row := self.table.row) else [])),
        )
        own = [(key, ACTIONS[key][0] if key in ACTIONS else "tail the log") for key in self.table.view.keys]
        self._put(self._parts["hints"], Text("\n").join([text.hints(own), text.hints(_EVERYWHERE)]))
        self._draw_staleness()

    def _draw_staleness(self) -> None:
        if self.fleet is None:
            words = f"No data yet: {self._error}" if self._error else f"Asking {self.link.address}…"
        elif self._error or time.time() - self.fleet.at > self._stale_after:
            words = f"STALE: as of {ago(self.fleet.at)}. Trying again: {self._error or 'the server is slow to answer'}"
        else:
            words = ""
        self._put(self._parts["stale"], text.prose([words]))
        self._parts["stale"].display = bool(words)
        self.table.set_class(bool(words), "stale")
        self._put(self._parts["problems"], self._problems(stale=bool(words)))

    def _problems(self, *, stale: bool) -> Text:
        found = [
            (SEVERITY_TONES[each["severity"]], f"{each['subject']}: {each['what']}")
            for each in (self.fleet.problems if self.fleet else ())
        ]
        if not found:
            if stale or self.fleet is None:
                return Text("  Whether anything is wrong is not known.")
            sizes = f"{count(len(self.fleet.nodes), 'node')} and {count(len(self.fleet.models), 'model')}"
            return Text(f"✓ Nothing is wrong with {sizes}.", "green")
        most = max(_PROBLEMS_SHOWN, self.size.height // 7)
        lines = [text.mark(tone) + text.line(words, tone) for tone, words in found]
        if len(lines) > most + 1:
            lines[most:] = [Text(f"  and {len(lines) - most} more; n goes through them", "dim")]
        return Text("\n").join(lines)

    def on_resize(self, event: events.Resize) -> None:
        self._parts["address"].display = event.size.width >= 100

    def action_look(self) -> None:
        self._wanted.set()

    def action_view(self, index: int) -> None:
        self.table = self.tables[index]
        for table in self.tables:
            table.display = table is self.table
        with self.prevent(Input.Changed):
            self._filter.value = self.table.wanted
        self._filter.display = bool(self.table.wanted)
        self.screen.set_focus(self.table)
        self._draw()

    def action_turn(self, by: int) -> None:
        self.action_view((self.tables.index(self.table) + by) % len(self.tables))

    def action_next_problem(self) -> None:
        places = [
            (t, r)
            for t, table in enumerate(self.tables)
            for r, row in enumerate(table.every)
            if row.in_trouble
        ]
        if places:
            row = self.table.row
            here = (self.tables.index(self.table), self.table.every.index(row) if row else -1)
            view, index = next((place for place in places if place > here), places[0])
            self.tables[view].filter("")
            self.action_view(view)
            self.table.go_to(index)

    def action_filter(self) -> None:
        self._filter.display = True
        self.screen.set_focus(self._filter)

    def action_unfilter(self) -> None:
        self.table.filter("")
        self.action_turn(0)

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.input is self._filter:
            self.table.filter(event.value)
            self.table.go_to(self.table.cursor)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.input is self._filter:
            self.action_turn(0)

    def action_act(self, key: str) -> None:
        if key in self.table.view.keys and (row := self.table.row):
            screen = (
                Dialog(self.link, ACTIONS[key][1](row))
                if key in ACTIONS
                else Logs(self.link, row.name, self._every / 2)
            )
            self.push_screen(screen)

    def action_details(self) -> None:
        table = self.table
        if row := table.row:
            self.push_screen(
                Details(
                    self.link,
                    row,
                    lambda: next((r for r in table.every if r.key == row.key), None),
                    self._every,
                )
            )
