"""A table whose cursor stays on its row. DataTable scrolls sideways, and loses its place when it is refilled."""

from typing import ClassVar

from rich.cells import cell_len
from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from llmgw.cli.console import text
from llmgw.cli.console.fleet import Row, Tone
from llmgw.cli.console.views import View
from llmgw.cli.output import one_line

_GAP = 2
_LEFT_FOR_THE_LAST = 18


class Table(ScrollView, can_focus=True):
    """A view's rows, with a cursor and a filter. The header stays in line 0, whatever is scrolled under it."""

    DEFAULT_CSS = "Table { height: 1fr; overflow-x: hidden; scrollbar-size-vertical: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "page(-1)"),
        Binding("pagedown", "page(1)"),
        Binding("home", "move(-1000000)"),
        Binding("end", "move(1000000)"),
    ]

    class Moved(Message):
        """Says that the cursor is on another row."""

    def __init__(self, view: View) -> None:
        super().__init__(id=view.name.lower())
        self.view = view
        self.every: list[Row] = []
        self.rows: list[Row] = []
        """Those that the filter lets through."""
        self.cursor = 0
        self.wanted = ""
        self._loaded = False
        self._needs: list[int] = []

    @property
    def row(self) -> Row | None:
        return self.rows[self.cursor] if self.rows else None

    def fill(self, rows: list[Row]) -> None:
        self.every, self._loaded = rows, True
        self.filter(self.wanted)

    def filter(self, wanted: str) -> None:
        was, at = self.row, self.cursor
        self.wanted, words = wanted, wanted.casefold().split()
        self.rows = [row for row in self.every if all(word in _searched(row) for word in words)]
        columns = zip(self.view.columns, *(row.cells for row in self.every), strict=True)
        self._needs = [max(cell_len(_cell(each)) for each in column) for column in columns]
        keys = [row.key for row in self.rows]
        self.cursor = keys.index(was.key) if was and was.key in keys else max(0, min(at, len(keys) - 1))
        self.virtual_size = Size(0, len(keys) + 1)
        if self.cursor != at:
            # By as much as its row moved, so that it stays under the eye.
            self.scroll_to(y=self.scroll_y + self.cursor - at, animate=False)
        self.refresh()

    def go_to(self, index: int) -> None:
        self.cursor = max(0, min(index, len(self.rows) - 1))
        self._reveal()
        self.call_after_refresh(self._reveal)
        self.refresh()
        self.post_message(self.Moved())

    def _reveal(self) -> None:
        if (height := self.size.height - 1) > 0:
            top = min(self.cursor, max(self.scroll_offset.y, self.cursor - height + 1))
            self.scroll_to(y=top, animate=False, immediate=True)

    def on_resize(self) -> None:
        self._reveal()

    def action_move(self, rows: int) -> None:
        self.go_to(self.cursor + rows)

    def action_page(self, pages: int) -> None:
        self.action_move(pages * (self.size.height - 1))

    def on_click(self, event: events.Click) -> None:
        if event.y:
            self.go_to(self.scroll_offset.y + event.y - 1)

    def _widths(self, room: int) -> list[int]:
        """The widest columns give way first. The last takes what is left."""
        spare = room - _GAP * len(self._needs) - min(_LEFT_FOR_THE_LAST, self._needs[-1])
        most = room
        while most > 4 and sum(min(need, most) for need in self._needs[:-1]) > spare:
            most -= 1
        return [min(need, most) for need in self._needs[:-1]]

    def _laid_out(self, cells: list[object], tone: Tone, room: int) -> Text:
        parts = [text.line(_cell(cell), tone) for cell in cells]
        for part, width in zip(parts, self._widths(room), strict=False):
            part.truncate(width, pad=True)
        return Text.assemble(text.mark(tone), Text(" " * _GAP).join(parts))

    def render_line(self, y: int) -> Strip:
        room, index = self.scrollable_content_region.width, self.scroll_offset.y + y - 1
        drawn, style = Text(), self.rich_style
        if not self.rows:
            if y == 1 and self._loaded:
                drawn = Text("  ") + text.line(
                    "Nothing matches the filter." if self.every else self.view.empty
                )
        elif y == 0:
            drawn, style = self._laid_out(list(self.view.columns), "", room), style + Style(bold=True)
        elif index < len(self.rows):
            drawn = self._laid_out(self.rows[index].cells, self.rows[index].tone, room)
            if index == self.cursor:
                drawn, style = Text(drawn.plain), style + Style(reverse=True)
        drawn.truncate(room, overflow="ellipsis", pad=True)
        # A Text with no spans is rendered without its own style.
        return Strip(Text.assemble(drawn).render(self.app.console)).apply_style(style)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self.refresh()


def _cell(value: object) -> str:
    return "-" if value is None else one_line(value)


def _searched(row: Row) -> str:
    return " ".join([*(str(cell) for cell in row.cells if cell), *row.about]).casefold()
