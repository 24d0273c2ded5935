"""Reports of tokens, GPU-hours and energy by key, account or group."""

from typing import Any, Unpack

from sqlalchemy import Connection

from llmgw.control.usage.usage_csv import NAMES
from llmgw.proto.chargeback import SHOWN_FOR_NONE, By, Only
from llmgw.store import usage

_MS_AN_HOUR = _JOULES_A_KWH = 3_600_000
_DECIMALS = 9
"""They keep a millisecond and a joule."""


def report(
    db: Connection, by: By, since: float | None = None, until: float | None = None, **only: Unpack[Only]
) -> list[dict[str, Any]]:
    """Rows with the fields of `Charge`. They are plain, since there may be tens of thousands."""
    names, missing, rows = NAMES[by], SHOWN_FOR_NONE.get(by), []
    for *values, requests, prompt, completion, cached, gpu_ms, joules, estimated in usage.sums(
        db, names, since, until, **only
    ):
        row: dict[str, Any] = {name: value or missing for name, value in zip(names, values, strict=True)}
        row["requests"] = int(requests)
        row["prompt_tokens"] = int(prompt)
        row["completion_tokens"] = int(completion)
        row["cached_tokens"] = int(cached)
        row["gpu_hours"] = round(gpu_ms / _MS_AN_HOUR, _DECIMALS)
        row["kwh"] = round(joules / _JOULES_A_KWH, _DECIMALS)
        row["estimated_kwh"] = round(estimated / _JOULES_A_KWH, _DECIMALS)
        rows.append(row)
    # Those in brackets come last.
    return sorted(rows, key=lambda row: row[by].startswith("("))
