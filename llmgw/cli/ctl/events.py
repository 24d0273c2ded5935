"""Who changed what, beside what the system saw happen."""

import time
from collections.abc import Iterator
from enum import StrEnum
from functools import partial
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.follow import until_answered
from llmgw.cli.moments import moment
from llmgw.cli.output import one_line, say, show, show_json
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput

POLL = 1.0
PAGE = 1000
"""The most that the server gives at once."""

Event = dict[str, Any]


class Kind(StrEnum):
    """The two kinds of event that `--kind` chooses between."""

    AUDIT = "audit"
    SYSTEM = "system"


def _newest(client: Admin, query: dict[str, Any], count: int) -> list[Event]:
    found: list[Event] = []
    while len(found) < count:
        wanted = min(PAGE, count - len(found))
        page = client.get("/events", **query, limit=wanted)
        found = page + found
        if len(page) < wanted:
            break
        query = query | {"before": page[0]["id"]}
    return found


def _later(client: Admin, query: dict[str, Any], after: int) -> Iterator[Event]:
    while True:
        page = until_answered(client, partial(client.get, "/events", **query, after=after, limit=PAGE), POLL)
        for event in page:
            after = event["id"]
            yield event
        if len(page) < PAGE:
            time.sleep(POLL)


def _line(id: object, when: str, actor: str, what: str) -> str:
    """Fixed widths, so that lines that come later stand under the first. A reason cannot forge a second line."""
    return f"{id!s:<7}  {when:<19}  {one_line(actor):<12}  {one_line(what)}"


def _show(event: Event, as_json: bool) -> None:
    if as_json:
        show_json(event, indent=None)
        return
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["at"]))
    show(_line(event["id"], when, event["author"], event["what"]))


@command()
def events(
    session: Session,
    node: Annotated[str | None, typer.Option(help="Only what concerns this node.")] = None,
    model: Annotated[str | None, typer.Option(help="Only what concerns this model.")] = None,
    actor: Annotated[str | None, typer.Option(metavar="LOGIN", help="Only what this account did.")] = None,
    kind: Annotated[Kind | None, typer.Option(help="Only changes, or only llmgw's own events.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2h, or 2026-03-01T14:00.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="As --since.")] = None,
    limit: Annotated[
        int, typer.Option("-n", "--limit", min=1, max=10**6, help="How many of the newest.")
    ] = 50,
    before: Annotated[
        int | None, typer.Option(metavar="ID", min=0, help="Only older than this event.")
    ] = None,
    follow: Annotated[bool, typer.Option("-f", "--follow", help="Go on until Ctrl-C.")] = False,
) -> None:
    """Show who changed what, and what happened by itself. Oldest first."""
    if follow and (until is not None or before is not None):
        raise BadInput(
            "--follow waits for new events, which --until and --before leave out; give one or the other"
        )
    query: dict[str, Any] = {"node": node, "model": model, "author": actor, "kind": kind, "before": before}
    query |= {"since": moment("--since", since), "until": moment("--until", until)}
    client = session.client
    found = _newest(client, query, limit + 1)
    more, found = len(found) > limit, found[-limit:]
    if session.as_json and not follow:
        show_json(found)
    elif found or follow:
        if not session.as_json:
            show(_line("ID", f"TIME ({time.strftime('%Z')})", "ACTOR", "WHAT"))
        for event in found:
            _show(event, session.as_json)
    else:
        say("No events match." if any(value is not None for value in query.values()) else "No events yet.")
    if follow:
        for event in _later(client, query, found[-1]["id"] if found else 0):
            _show(event, session.as_json)
    elif more:
        say(f"There are older events; add --before {found[0]['id']} for the next page.")
