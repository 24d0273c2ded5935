"""What the planner says, for people. It takes the JSON forms, so that `ctl` need not load the planner."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llmgw.cli.output import ago, one_line, say, show, show_table
from llmgw.util.readable import count, few, format_duration, format_moment, format_power

Row = Mapping[str, Any]
_NAMED = 4


def where(shards: Iterable[Row]) -> str:
    """`gpu01[0,1] gpu02[0,1]`"""
    return " ".join(s["node"] + (f"[{','.join(map(str, s['gpus']))}]" if s["gpus"] else "") for s in shards)


def serving(model: Row) -> str | None:
    """`2/3 (1-8)`: the replicas that serve, those that are wanted, and the range of one that scales."""
    if model["endpoints"]:
        return None
    words = f"{model['serving']}/{model['replicas']}"
    return "{} ({}-{})".format(words, *model["range"]) if model["range"] else words


def _few(names: Sequence[str], joint: str) -> str:
    rest = len(names) - _NAMED
    return joint.join(names[:_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _when(moment: float) -> str:
    left = round(moment - time.time())
    if left <= 0:
        return "now"
    clock = time.strftime("%H:%M:%S" if left < 12 * 3600 else "%Y-%m-%d %H:%M", time.localtime(moment))
    return f"at {clock}, in {format_duration(left)}"


def show_moves(moves: Iterable[Row]) -> None:
    rows = [
        (
            move["action"],
            move["model"],
            move.get("replica"),
            where(move.get("leaves", ())),
            where(move.get("goes_to", ())),
            move["reason"] if move.get("at") is None else f"stops {_when(move['at'])}: {move['reason']}",
        )
        for move in moves
    ]
    if rows:
        show_table(("ACTION", "MODEL", "REPLICA", "FROM", "TO", "WHY"), rows)
    else:
        show("Nothing would move.")


def announce(moves: Iterable[Row]) -> None:
    """Warns of each replica that is stopped before anything serves in its place, and of each that cannot move."""
    for move in moves:
        who, reason = f"{move['replica']} ({move['model']})", move["reason"]
        if move["at"] and move["action"] == "stop":
            say(
                one_line(
                    f"{who} has nowhere to go, and is stopped at {format_moment(move['at'])}, when {reason}"
                )
            )
        elif move["at"]:
            later = f"before its replacement on {where(move['goes_to'])} serves"
            say(one_line(f"{who} is stopped at {format_moment(move['at'])}, {later}, when {reason}"))
        elif move["action"] == "unplaced" and move["replica"]:
            say(one_line(f"{who} stays, and the drain waits: {reason}"))


def rejection(reason: Row) -> str:
    return one_line(f"{reason['rule']} rejects {count(reason['count'], 'node')}: {reason['detail']}")


def _show_rejections(rejections: Iterable[Row]) -> None:
    for each in rejections:
        show("  " + rejection(each))


def show_unplaced(unplaced: Sequence[Row]) -> None:
    """Equal entries that follow each other are shown once."""
    run = 0
    for position, entry in enumerate(unplaced):
        run += 1
        if position + 1 < len(unplaced) and unplaced[position + 1] == entry:
            continue
        what = f"{count(run, 'replica')} of {entry['model']}"
        if entry.get("waits"):
            show(one_line(f"Room for {what} comes once others have stopped. Until then:"))
        else:
            show(one_line(f"No place for {what}:"))
        _show_rejections(entry["rejections"])
        if not entry["rejections"]:
            show("  there are no nodes")
        run = 0


def show_explanation(explanation: Row) -> None:
    placed = explanation["placed"]
    show(one_line(f"{explanation['model']}: {len(placed)} placed, {explanation['wanted']} wanted"))
    for each in placed:
        profile = f" with profile {each['profile']}" if each.get("profile") else ""
        name = each.get("replica") or "A new replica"
        show("\n" + one_line(f"{name} on {where(each['shards'])}{profile}: {each['why']}"))
        show(f"  {count(each['candidates'], 'node')} could take it")
        _show_rejections(each["rejections"])
    if explanation["unplaced"]:
        show("")
        show_unplaced(explanation["unplaced"])


def show_headroom(rows: Iterable[Row]) -> None:
    show_table(
        ("MODEL", "REPLICAS", "MORE", "WOULD NOT SURVIVE", "LIMITED BY"),
        (
            (
                row["model"],
                row["replicas"],
                "no limit" if row.get("more") is None else row["more"],
                ", ".join(row["would_not_survive"]),
                _few([f"{count(r['count'], 'node')}: {r['detail']}" for r in row["limited_by"]], "; "),
            )
            for row in rows
        ),
        empty="There are no models to place.",
    )


def _power(watts: float | None) -> str | None:
    return None if watts is None else format_power(watts)


def _hold(hold: Row | None) -> str | None:
    if not hold:
        return None
    reason = f": {hold['reason']}" if hold.get("reason") else ""
    return f"{hold.get('state') or 'held'}, by {hold['author']} {ago(hold['since'])}{reason}"


def _booking(booking: Row | None) -> str | None:
    if not booking:
        return None
    words = [f"booked for {format_moment(booking['at'])}"] if booking["at"] else []
    words += [f"until {format_moment(booking['until'])}"] if booking["until"] else []
    return " ".join(words)


def _draw(row: Row) -> str:
    over = row.get("usable") is not None and round(row["draw"] - row["usable"], 3) > 0
    draw = format_power(row["draw"]) + ("+" if row.get("unknown") else "")
    return f"{draw} OVER" if over else draw


def show_draws(rows: Sequence[Row]) -> None:
    show_table(
        ("DOMAIN", "NODES", "DECLARED", "DERIVED", "MEASURED", "DRAW", "USABLE", "CAP", "HOLD"),
        (
            (
                row["domain"],
                _few(row["nodes"], ","),
                *(_power(row.get(key)) for key in ("declared", "derived", "measured")),
                _draw(row),
                _power(row.get("usable")),
                _power(row.get("cap")),
                "; ".join(filter(None, [_hold(row.get("hold")), _booking(row.get("booking"))])) or None,
            )
            for row in rows
        ),
        empty="No node has a location; give one with `llmgw ctl label NODE llmgw.io/rack=r1`.",
    )
    if unknown := sorted({node for row in rows for node in row.get("unknown", ())}):
        show(
            one_line(
                f"+ The draw of {few(unknown)} is known only in part; set `base_power` or facility.estimates."
            )
        )
