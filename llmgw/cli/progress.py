"""An operation's progress in words, for lines, bars, tables and the console."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llmgw.util.readable import format_size

View = dict[str, Any]
Draw = Callable[[list[View]], None]


def flatten(views: Iterable[View], depth: int = 0) -> Iterator[tuple[int, View]]:
    for view in views:
        yield depth, view
        yield from flatten(view.get("parts", []), depth + 1)


def amount(transfer: View) -> str:
    done, total = transfer["done"], transfer.get("total")
    if total:
        return f"{format_size(done)} of {format_size(total)} ({min(100, done * 100 // total)}%)"
    return format_size(done) if done else ""


def shown_state(view: View) -> str:
    return "cancelled" if view.get("cancelled") else str(view["state"])


def status(view: View, depth: int) -> str:
    """Why an operation that was asked for has failed is left to the caller, who raises it."""
    if view["state"] == "running":
        return str(view["step"]) or "running"
    told = view["step"] not in ("", view["state"]) and (depth or view["state"] != "failed")
    return f"{shown_state(view)}: {view['step']}" if told else shown_state(view)
