"""Usage as CSV. Anyone who makes a key chooses its name, so no cell may run as a formula."""

import csv
import io
import re
from collections.abc import Iterable, Mapping

COLUMNS = ("key", "account", "model", "requests", "prompt_tokens", "completion_tokens", "cached_tokens")

# Also after a separator: where spreadsheets split on `;`, they cut a quoted cell there.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[-=+@\uff0b\uff0d\uff1d\uff20])""")


def _cell(value: object) -> object:
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


def as_csv(rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(COLUMNS)
    writer.writerows([_cell(row[column]) for column in COLUMNS] for row in rows)
    return text.getvalue()
