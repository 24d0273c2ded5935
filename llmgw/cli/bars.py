"""Operations as progress bars. Cells are `Text`, which Rich does not search for markup."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from llmgw.cli.output import one_line, sanitize
from llmgw.cli.progress import Draw, View, amount, flatten, status

_ENDED = {"done": ("✓", "+", "green"), "failed": ("✗", "x", "red")}


def _rows(view: View, depth: int, spinner: Spinner, unicode: bool) -> Iterator[RenderableType]:
    row = Table.grid(padding=(0, 1))
    row.add_column(width=1)
    row.add_column(overflow="fold")
    mark: RenderableType = spinner
    if ended := _ENDED.get(view["state"]):
        mark = Text(ended[0] if unicode else ended[1], ended[2])
    row.add_row(
        mark, Text.assemble((one_line(view["id"]), "bold"), " ", sanitize(status(view, depth)).strip())
    )
    yield Padding.indent(row, 2 * depth)
    if not ended and (transfer := view.get("transfer")):
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            ProgressBar(total=transfer.get("total") or None, completed=transfer["done"], width=24),
            Text(f"{amount(transfer)} {one_line(transfer['what'])}", no_wrap=True, overflow="ellipsis"),
        )
        yield Padding.indent(bar, 2 * depth + 2)


@contextmanager
def bars() -> Iterator[Draw]:
    console = Console(stderr=True)
    unicode = not console.options.ascii_only
    spinner = Spinner("dots" if unicode else "line")
    # Redirected, stdout would end up on stderr.
    with Live(console=console, refresh_per_second=8, redirect_stdout=False) as live:

        def draw(views: list[View]) -> None:
            live.update(
                Group(*(row for at, view in flatten(views) for row in _rows(view, at, spinner, unicode)))
            )

        yield draw
