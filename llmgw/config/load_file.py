"""The load file, which `llmgw plan --replay` reads and `llmgw ctl export --load` writes."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, pairwise
from statistics import median_low
from typing import NamedTuple

from llmgw.proto.slurm_auto import RecordedLoad
from llmgw.proto.traffic import LoadHistory
from llmgw.util import spreadsheet
from llmgw.util.errors import BadInput, did_you_mean
from llmgw.util.readable import count, few, format_duration
from llmgw.util.spreadsheet import Cell, Row, Unreadable
from llmgw.util.spreadsheet_times import times as read_times

MAX_BYTES = 64 * 2**20
MAX_DAYS = 93
MAX_REQUESTS = 10_000_000
HEADER_WITHIN = 50
"""Rows. Those above the header are a title."""
GAP = 3
"""Rows are missing between two that are more than this many usual steps apart."""

_TIME = re.compile(r"(time|timestamp|date[ _/]?time|date)( ?\(?utc\)?)?", re.IGNORECASE)


class Reading(NamedTuple):
    """What a load file holds, and what its user should know of how it was read."""

    load: RecordedLoad
    warnings: list[str]


class _Columns(NamedTuple):
    """Where the header puts things."""

    time: list[int]
    """One column, or a date's and a time's."""
    models: dict[str, int]
    others: list[int]
    """Those with any other name."""


def _heading(model: str) -> str:
    """A name that starts with an apostrophe gets another, so that no two models have the same heading."""
    return f"'{model}" if model.startswith("'") else spreadsheet.as_text(model)


def dump(history: LoadHistory) -> str:
    """A minute whose load is unknown has empty cells."""
    rows: list[Sequence[object]] = [["time", *map(_heading, history.models)]]
    for at, *values in zip(history.times, *history.models.values(), strict=True):
        rows.append([f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%SZ}", *values])
    return spreadsheet.write(rows)


def _model_of(heading: str, models: Collection[str]) -> str | None:
    for matches in (
        [model for model in models if _heading(model) == heading],
        [model for model in models if model == heading],
        [model for model in models if model.casefold() == heading.casefold()],
    ):
        if len(matches) == 1:
            return matches[0]
    return None


def _headers(text: str, separators: str) -> Iterator[tuple[Row, str]]:
    for separator in separators:
        with suppress(Unreadable):
            for row in islice(spreadsheet.rows(text, separator), HEADER_WITHIN):
                if any(map(_TIME.fullmatch, row.cells)):
                    yield row, separator


def _find_header(text: str, separators: str, models: Collection[str]) -> tuple[Row, str]:
    """With its separator. A title may have the word `date` too, so the row that names most models wins."""
    if found := list(_headers(text, separators)):
        return max(found, key=lambda each: sum(bool(_model_of(cell, models)) for cell in each[0].cells))
    example = ",".join(["time", *islice(models, 3)])
    raise Unreadable(None, f"no column is named `time`; start the file with a line such as `{example}`")


def _columns(header: Row, models: Collection[str], ignored: Collection[str]) -> _Columns:
    named = {place: cell for place, cell in enumerate(header.cells) if cell}
    timed = [place for place, cell in named.items() if _TIME.fullmatch(cell)]
    time = [place for place in timed if not _model_of(named[place], models)] or timed[:1]
    time.sort(key=lambda place: named[place].lower() != "date")
    if time[1:] and [named[place].lower() for place in time] != ["date", "time"]:
        raise Unreadable(header.line, f"{len(time)} columns are named as the time; remove all but one")
    found = _Columns(time, {}, [])
    for place, cell in named.items():
        if place in time or cell in map(_heading, ignored):
            continue
        if (model := _model_of(cell, models)) is None:
            found.others.append(place)
        elif found.models.setdefault(model, place) != place:
            raise Unreadable(header.line, f"two columns are named {model!r}; add them up, or remove one")
    return found


def _is_data(row: Row, header: Row, columns: _Columns) -> bool:
    """Files that were joined repeat their header. `#N/A` and `####` are a spreadsheet's errors, and no comments."""
    is_comment = re.match(r"#($|[^#A-Z])", row.cells[0]) and (0 in columns.time or not any(row.cells[1:]))
    return row.line > header.line and row.cells != header.cells and not is_comment


def _check_names(header: Row, columns: _Columns, body: Sequence[Row], models: Collection[str]) -> list[str]:
    """Gives warnings. Numbers that no model gets, beside a model that gets none, are a misspelt name."""
    missing = [model for model in models if model not in columns.models]
    for place in columns.others:
        if missing and any(place < len(cells) and spreadsheet.is_number(cells[place]) for _, cells in body):
            heading = header.cells[place]
            raise Unreadable(
                header.line,
                f"the column {heading[:200]!r} names no model of the fleet{did_you_mean(heading, missing)}, and "
                f"there is no column for {few(missing)}; rename the column, or remove it",
            )
    if not columns.models:
        raise Unreadable(header.line, f"no column names a model of the fleet; add one for {few(missing)}")
    return [
        f"the column {header.cells[place][:200]!r} names no model that the fleet runs, and is left out"
        for place in columns.others
    ] + [f"there is no column for {model}, so it gets no requests" for model in missing]


def _check_shape(row: Row, header: Row, columns: _Columns) -> None:
    if not all(_cell(row, place).text for place in columns.time):
        raise Unreadable(row.line, "the row has no time; add it, or remove the row")
    # Unnamed columns to the left number the rows. One further on may be half of a number that was cut in two.
    for place in range(min(*columns.time, *columns.models.values()), len(row.cells)):
        if row.cells[place] and not (place < len(header.cells) and header.cells[place]):
            raise Unreadable(
                row.line,
                f"{Cell(row.line, row.cells[place])} is in column {place + 1}, which has no name; name the column, "
                "or put quotes around numbers that hold the separator",
            )


def _cell(row: Row, place: int) -> Cell:
    return Cell(row.line, row.cells[place] if place < len(row.cells) else "")


def _loads(body: Sequence[Row], columns: _Columns, separator: str) -> list[tuple[float, ...] | None]:
    """For each row. None where all of its models' cells are empty."""
    table = [[_cell(row, place) for place in columns.models.values()] for row in body]
    values = spreadsheet.numbers((cell for cells in table for cell in cells if cell.text), separator)
    found: list[tuple[float, ...] | None] = []
    for cells in table:
        if not any(cell.text for cell in cells):
            found.append(None)
            continue
        for model, cell in zip(columns.models, cells, strict=True):
            if not cell.text:
                raise Unreadable(
                    cell.line,
                    f"{model} has no value; write 0 if it had no requests, or remove the row if that is unknown",
                )
            if not 0 <= values[cell.text] <= MAX_REQUESTS:
                raise Unreadable(
                    cell.line, f"{model} has {cell}; write its requests in flight, from 0 to {MAX_REQUESTS:,}"
                )
        found.append(tuple(values[cell.text] for cell in cells))
    return found


def _in_order(
    stamps: Sequence[Cell], times: Sequence[float], loads: Sequence[tuple[float, ...] | None]
) -> dict[float, tuple[float, ...]]:
    """The known loads by their times. A row that is there twice counts once."""
    seen: dict[float, tuple[Cell, tuple[float, ...]]] = {}
    for stamp, at, load in zip(stamps, times, loads, strict=True):
        if load is not None and seen.setdefault(at, (stamp, load))[1] != load:
            raise Unreadable(
                stamp.line,
                f"{stamp} is also on line {seen[at][0].line}, with another load; remove one of them, or write "
                "the times in full, with their seconds and in UTC",
            )
    if len(seen) < 2:
        raise Unreadable(None, f"it has {count(len(seen), 'row')} of load; a replay needs two or more")
    if (span := max(seen) - min(seen)) > MAX_DAYS * 86400:
        first, last = seen[min(seen)][0], seen[max(seen)][0]
        raise Unreadable(
            last.line,
            f"{last} is {format_duration(span)} after {first} on line {first.line}, and a replay covers at most "
            f"{MAX_DAYS} days; correct the date, or split the file",
        )
    return {at: seen[at][1] for at in sorted(seen)}


def _gap_warnings(stamps: Sequence[Cell], times: Sequence[float]) -> list[str]:
    stamp_at = dict(zip(times, stamps, strict=True))
    steps = [(after - before, before) for before, after in pairwise(sorted(stamp_at))]
    usual = median_low(length for length, _ in steps)
    # A file that is written by hand has rows only where the load turns.
    is_regular = 2 * sum(abs(length - usual) <= usual / 4 for length, _ in steps) > len(steps)
    if not is_regular or not (gaps := [step for step in steps if step[0] > GAP * usual]):
        return []
    longest, start = max(gaps)
    return [
        f"rows are mostly {format_duration(usual)} apart, but are missing in {count(len(gaps), 'place')}, so a "
        f"straight line joins the rows around them; the longest gap is {format_duration(longest)}, after line "
        f"{stamp_at[start].line}"
    ]


def _read(content: bytes, models: Collection[str], ignored: Collection[str]) -> Reading:
    if len(content) > MAX_BYTES:
        raise Unreadable(None, f"it is larger than {MAX_BYTES >> 20} MiB; split it, or keep a row a minute")
    text, separators = spreadsheet.text_and_separators(content)
    header, separator = _find_header(text, separators, models)
    columns = _columns(header, models, ignored)
    if not (body := [row for row in spreadsheet.rows(text, separator) if _is_data(row, header, columns)]):
        raise Unreadable(header.line, "no rows follow the header; a replay needs two or more")
    warnings = _check_names(header, columns, body, models)
    for row in body:
        _check_shape(row, header, columns)
    stamps = [Cell(row.line, " ".join(_cell(row, place).text for place in columns.time)) for row in body]
    times, loads = read_times(stamps, separator), _loads(body, columns, separator)
    known = _in_order(stamps, times, loads)
    if unknown := loads.count(None):
        longest = format_duration(max(b - a for a, b in pairwise(known)))
        warnings.append(
            f"the load is unknown in {count(unknown, 'row')}, so a straight line joins the rows around them, "
            f"which are up to {longest} apart"
        )
    warnings += _gap_warnings(stamps, times)
    given = dict(zip(columns.models, map(list, zip(*known.values(), strict=True)), strict=True))
    series = {model: given.get(model, [0.0] * len(known)) for model in models}
    return Reading(RecordedLoad(times=list(known), models=series), warnings)


def parse(content: bytes, models: Collection[str], *, name: str, ignored: Collection[str] = ()) -> Reading:
    """The load of each of `models`. `name` is what errors call the file. `ignored` models need no GPUs."""
    try:
        return _read(content, models, ignored)
    except Unreadable as error:
        raise BadInput(f"{name}, line {error.line}: {error}" if error.line else f"{name}: {error}") from None
