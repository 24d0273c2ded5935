"""Records GPU time and energy as usage, and shares each model's out by tokens.

A model's time is first recorded as unused. `gpu_shares` has each payer's tokens in each minute, and what it has been
charged for that minute so far. Sharing out only moves amounts between those rows, so their total never changes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from llmgw.proto.chargeback import UNOBSERVED, UNUSED, Holding, Payer
from llmgw.proto.traffic import MOST
from llmgw.store import buckets, clock, usage_spans
from llmgw.store.database import upsert
from llmgw.store.tables.gpu_time import gpu_shares, gpu_time_recorded, unshared_minutes
from llmgw.store.usage_spans import MINUTE
from llmgw.util.shares import split

LONGEST_STEP = 120
"""Seconds. After a longer gap, nobody can say who had the GPUs."""
LONGEST_GAP = 31 * 86400
"""After a longer one, the fleet is taken to have been switched off, or the clock to have been wrong."""
SHARES_KEPT = 4 * 86400.0
"""Tokens that are reported later than this get no GPU time."""
LONGEST_REQUEST = 2 * 3600
_GAP_AT_ONCE = 1000 * MINUTE
_MINUTES_AT_ONCE = 30
_AMOUNTS = ("gpu_ms", "joules", "estimated_joules")
_NOTHING = dict.fromkeys(("tokens", *_AMOUNTS), 0)

_Entry = tuple[int, Payer, Mapping[str, int]]


class Work(NamedTuple):
    """The tokens of requests that ended together."""

    payer: Payer
    tokens: int
    ended_at: float
    seconds: float


def _minutes(since: float, until: float) -> Iterator[tuple[int, float]]:
    """The part of a period that lies in each minute: when it starts, and how long it is."""
    for minute in range(buckets.floor(since, MINUTE), math.ceil(until), MINUTE):
        start = max(minute, since)
        yield int(start), min(minute + MINUTE, until) - start


def _add_to_shares(db: Connection, entries: Iterable[_Entry]) -> set[int]:
    """Gives their minutes. A row keeps the first time that it is given, which dates all its charges."""
    rows = [
        {"minute": buckets.floor(at, MINUTE), "at": at, **payer._asdict(), **_NOTHING, **counts}
        for at, payer, counts in entries
    ]
    if rows:
        db.execute(buckets.adding(db, gpu_shares, tuple(_NOTHING)), rows)
    return {row["minute"] for row in rows}


def _to_be_shared(db: Connection, entries: Iterable[_Entry]) -> None:
    if minutes := _add_to_shares(db, entries):
        minute = unshared_minutes.c.minute
        minutes -= set(db.scalars(select(minute).where(minute.between(min(minutes), max(minutes)))))
    if minutes:
        db.execute(insert(unshared_minutes), [{"minute": minute} for minute in minutes])


def note_work(db: Connection, done: Iterable[Work], now: float) -> None:
    """A request's tokens are spread evenly over the time that it took."""
    entries = []
    for work in done:
        if work.ended_at < now - SHARES_KEPT + LONGEST_REQUEST:
            continue
        began = work.ended_at - min(max(work.seconds, 0.001), LONGEST_REQUEST)
        for at, seconds in _minutes(began, work.ended_at):
            share = seconds / (work.ended_at - began)
            entries.append((at, work.payer, {"tokens": min(max(round(work.tokens * share), 1), MOST)}))
    _to_be_shared(db, entries)


def recorded_until(db: Connection) -> int | None:
    until: int | None = db.scalar(select(gpu_time_recorded.c.until))
    return until


def _amounts(holdings: Mapping[Payer, Holding], since: int, until: int) -> Iterator[_Entry]:
    gpus = [holding.gpus for holding in holdings.values()]
    for at, seconds in _minutes(since, until):
        times = split(round(sum(gpus) * seconds * 1000), gpus)
        for (payer, holding), gpu_ms in zip(holdings.items(), times, strict=True):
            amounts = gpu_ms, round(holding.watts * seconds), round(holding.estimated_watts * seconds)
            if any(amounts):
                # A model's time has one date in each minute, so that no period has a correction without it.
                dated = buckets.floor(at, MINUTE) if payer.account == UNUSED else at
                yield dated, payer, dict(zip(_AMOUNTS, amounts, strict=True))


def record(db: Connection, holdings: Mapping[Payer, Holding], now: float) -> bool:
    """Charges the time since the last record, whichever server made that. True if more of a long gap is left."""
    last, until = db.execute(select(gpu_time_recorded)).first(), int(now)
    gpus = round(sum(holding.gpus for holding in holdings.values()))
    since = last.until if last and until - last.until <= LONGEST_GAP else until
    if since > until:
        return False
    if last and until - since > LONGEST_STEP:
        # The last step is left, to be charged as usual.
        holdings, gpus = {Payer.nobody(UNOBSERVED): Holding(last.gpus)}, last.gpus
        until = min(until - 1, since + _GAP_AT_ONCE)
    entries = list(_amounts(holdings, since, until))
    usage_spans.enter(db, entries)
    _to_be_shared(db, (entry for entry in entries if entry[1].account == UNUSED))
    upsert(db, gpu_time_recorded, {"id": 1}, until=until, gpus=gpus)
    return until < int(now)


class _Share(NamedTuple):
    """One payer's part in one model's minute."""

    at: int
    payer: Payer
    tokens: int
    amounts: Sequence[int]


def _corrections(shares: Sequence[_Share]) -> Iterator[_Entry]:
    tokens = [share.tokens for share in shares]
    if not any(tokens):
        return
    gpu_ms, joules, estimated = (sum(column) for column in zip(*(s.amounts for s in shares), strict=True))
    parts = split(gpu_ms, tokens), split(joules - estimated, tokens), split(estimated, tokens)
    for share, time, measured, guessed in zip(shares, *parts, strict=True):
        due = time, measured + guessed, guessed
        more = {name: new - old for name, new, old in zip(_AMOUNTS, due, share.amounts, strict=True)}
        if any(more.values()):
            yield share.at, share.payer, more


def share_out(db: Connection) -> bool:
    """Does a bounded part of the minutes that have new time or new tokens. True if there may be more."""
    read, most = 0, usage_spans.ROWS_AT_ONCE
    columns = gpu_shares.c[("at", "tokens", *_AMOUNTS, *Payer._fields)]
    minutes = db.scalars(
        select(unshared_minutes.c.minute).order_by(unshared_minutes.c.minute).limit(_MINUTES_AT_ONCE)
    ).all()
    for minute in minutes:
        by_model = defaultdict(list)
        rows = db.execute(select(*columns).filter_by(minute=minute).order_by(*gpu_shares.primary_key)).all()
        for at, tokens, gpu_ms, joules, estimated, *names in rows:
            payer = Payer(*names)
            by_model[payer.model].append(_Share(at, payer, tokens, (gpu_ms, joules, estimated)))
        entries = [entry for shares in by_model.values() for entry in _corrections(shares)]
        _add_to_shares(db, entries)
        usage_spans.enter(db, entries)
        db.execute(delete(unshared_minutes).filter_by(minute=minute))
        if (read := read + len(rows)) > most:
            return True
    return len(minutes) == _MINUTES_AT_ONCE


def rename_account(db: Connection, account: str, new_name: str) -> None:
    minute = gpu_shares.c.minute
    at = db.scalar(select(minute).order_by(minute).limit(1))
    # By the primary key, a few hundred minutes at a time.
    while at is not None:
        some = range(at, at + buckets.TIMES_AT_ONCE * MINUTE, MINUTE)
        db.execute(
            update(gpu_shares).where(minute.in_(some)).filter_by(account=account).values(account=new_name)
        )
        at = db.scalar(select(minute).where(minute >= some.stop).order_by(minute).limit(1))


def follow_clock(db: Connection, jump: float) -> None:
    """No time passes in a jump of the clock, so none is charged for it."""
    db.execute(update(gpu_time_recorded).values(until=gpu_time_recorded.c.until + round(jump)))


def forget_after(db: Connection, moment: float) -> None:
    """Leaves those minutes shared out as they are, as their usage is about to get other dates."""
    db.execute(delete(gpu_shares).where(gpu_shares.c.minute > int(moment)))


def forget(db: Connection, now: float) -> bool:
    """Does a bounded part. True if there may be more."""
    minute = gpu_shares.c.minute
    old = minute < int(clock.before(db, SHARES_KEPT, now))
    last = db.scalar(select(minute).where(old).order_by(minute).offset(usage_spans.ROWS_AT_ONCE).limit(1))
    db.execute(delete(gpu_shares).where(old if last is None else minute <= last))
    return last is not None
