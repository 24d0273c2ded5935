"""What happened to each request."""

import time
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.moments import moment
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_duration

PAGE = 1000
"""The most that the server gives at once."""

Logged = dict[str, Any]


def _newest(client: Admin, query: dict[str, Any], count: int) -> list[Logged]:
    found: list[Logged] = []
    while len(found) < count:
        wanted = min(PAGE, count - len(found))
        found += (page := client.get("/requests", **query, limit=wanted))
        if len(page) < wanted:
            break
        query = query | {"before": page[-1]["id"]}
    return found


def _took(milliseconds: float | None) -> str | None:
    return None if milliseconds is None else format_duration(milliseconds / 1000)


def _cells(request: Logged) -> dict[str, object]:
    return {
        "id": request["id"],
        "time": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(request["at"])),
        "account": request["account"],
        "key": request["key"],
        "model": request["model"],
        "api": request["api"],
        "replica": request["replica"],
        "status": request["status"],
        "error": request["error"],
        "retries": request["retries"],
        "prompt": request["prompt_tokens"],
        "cached": request["cached_tokens"],
        "completion": request["completion_tokens"],
        "queue": _took(request["queue_ms"]),
        "first token": _took(request["first_token_ms"]),
        "total": _took(request["total_ms"]),
        "detail": request["detail"],
    }


def _show_one(request: Logged) -> None:
    cells = _cells(request)
    cells["time"] = f"{cells['time']} {time.strftime('%Z', time.localtime(request['at']))}"
    for name in ("prompt", "cached", "completion"):
        cells[name] = f"{cells[name]} tokens"
    show("\n".join(f"{name + ':':<13}{one_line(cell)}" for name, cell in cells.items() if cell is not None))


def _show_many(found: list[Logged]) -> None:
    columns = [
        "id",
        "time",
        "account",
        "key",
        "model",
        "status",
        "prompt",
        "completion",
        "queue",
        "first token",
        "total",
        "error",
    ]
    headers = [f"TIME ({time.strftime('%Z')})" if name == "time" else name.upper() for name in columns]
    show_table(headers, ([cells[name] for name in columns] for cells in map(_cells, found)))


@command()
def requests(
    session: Session,
    id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="Show all about one request, by its x-request-id."),
    ] = None,
    account: Annotated[str | None, typer.Option(metavar="LOGIN", help="Only this account's.")] = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only those of keys with this name.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Only those for this model.")] = None,
    status: Annotated[int | None, typer.Option(help="Only those with this status, such as 429.")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Only those that were refused, failed or given up.")
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2h, 14:00 or 2026-03-01T14:00.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Up to, and without, this time.")] = None,
    limit: Annotated[
        int, typer.Option("-n", "--limit", min=1, max=10**6, help="How many of the newest.")
    ] = 100,
    before: Annotated[str | None, typer.Option(metavar="ID", help="Only older than this request.")] = None,
) -> None:
    """Show what happened to requests, newest first. The log holds no prompts and no answers."""
    query: dict[str, Any] = {"id": id, "account": account, "key": key, "model": model, "status": status}
    query |= {"since": moment("--since", since), "until": moment("--until", until), "before": before}
    query["failed"] = "true" if failed else None
    found = _newest(session.client, query, limit + 1)
    more, found = len(found) > limit, found[:limit]
    if session.as_json:
        show_json(found)
    elif found and id is not None:
        _show_one(found[0])
    elif found:
        _show_many(found)
    elif any(value is not None for value in query.values()):
        say("No request matches. One is logged a second or two after its end.")
    else:
        say("No requests yet.")
    if more:
        query["since"] = found[-1]["at"]
        say(f"There are older requests; add --before {found[-1]['id']} for the next page.")
    if not (found and id is not None):
        for note in session.client.get("/requests/coverage", **query)["notes"]:
            say(note)
