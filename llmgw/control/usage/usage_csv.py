"""The columns of usage, and its CSV. Anyone who makes a key chooses its name, so no cell may run as a formula."""

from collections.abc import Iterable, Mapping

from llmgw.util import spreadsheet

NAMES = {"key": ("key", "account", "model"), "account": ("account",), "group": ("group",)}
"""What tells the rows of each report apart."""
TOKENS = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens")
AMOUNTS = ("gpu_hours", "kwh", "estimated_kwh")
HOW_MEASURED = (
    "Tokens, and who had each GPU, are measured. Each group's or account's part of a model's GPU time and "
    "energy is an estimate, by tokens. Energy is measured, except for the estimated kWh."
)


def columns(by: str | None) -> tuple[str, ...]:
    """Without `by`, only requests and tokens by key and model."""
    return (*NAMES[by], *TOKENS, *AMOUNTS) if by else (*NAMES["key"], *TOKENS)


def _cell(value: object) -> object:
    """A small number stays in the plain form, which is not `1e-05`."""
    return f"{value:.6f}" if isinstance(value, float) else value


def as_csv(rows: Iterable[Mapping[str, object]], by: str | None = None) -> str:
    names = columns(by)
    return spreadsheet.write([names, *([_cell(row[name]) for name in names] for row in rows)])
