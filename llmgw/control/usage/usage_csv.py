"""Usage as CSV. Anyone who makes a key chooses its name, so no cell may run as a formula."""

from collections.abc import Iterable, Mapping

from llmgw.util import spreadsheet

COLUMNS = ("key", "account", "model", "requests", "prompt_tokens", "completion_tokens", "cached_tokens")


def as_csv(rows: Iterable[Mapping[str, object]]) -> str:
    return spreadsheet.write([COLUMNS, *([row[column] for column in COLUMNS] for row in rows)])
