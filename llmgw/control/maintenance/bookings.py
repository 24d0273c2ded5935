"""Holds with times: booking one, and the steps of `BookedHold`.

An activity can run twice or late, so each step looks again in its own transaction, and does nothing unless it is due.
"""

import time
from collections import Counter

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.events import because
from llmgw.control.maintenance import facility, locations, rebalance
from llmgw.proto.maintenance import Booking, BookingStatus, HoldRequest, Moving, booking_ref
from llmgw.proto.units import parse_duration
from llmgw.store import bookings, clock, events, holds, nodes, replicas, slurm
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.readable import few, format_moment
from llmgw.util.times import zoned

MOVE_TAKES = 600.0
"""What a drain allows for each replica of a model, which moves one at a time."""
STOP_TAKES = 30.0
"""What is left is stopped this long before the domain must be empty. Slurm's jobs get their notice on top."""
FURTHEST = 366 * 86400.0
NODES_RETURN_WITHIN = 3600.0
"""How long after its end a booking waits for nodes that are still off, before it rebalances without them."""
LOOK_EVERY = 600.0
LOOK_SOON = 15.0


def _moment(flag: str, text: str | None, zone: str | None, now: float) -> float | None:
    if text is None:
        return None
    try:
        moment = now + parse_duration(text[1:]) if text.startswith("+") else zoned(text, zone)
    except (BadInput, ValueError) as error:
        raise BadInput(f"{flag}: {error}") from None
    if moment <= now:
        raise BadInput(f"{flag}: {text[:60]} is past; the server's clock says {format_moment(now)}")
    if moment > now + FURTHEST:
        raise BadInput(f"{flag}: {text[:60]} is more than a year ahead")
    return moment


def hold(
    db: Connection, config: ServerConfig, author: str, request: HoldRequest, now: float | None = None
) -> Moving:
    """Holds at once or books, as the request's times say. A domain has one booking, which a new one replaces."""
    now, earlier = now or time.time(), bookings.get(db, request.domain)
    at = _moment("--at", request.at, request.zone, now)
    until = _moment("--until", request.until, request.zone, now)
    if at is None and until is None:
        if earlier and earlier.phase == "held" and earlier.until:
            # Whoever holds it now may still be at work there when the booking ends.
            bookings.put(db, earlier.model_copy(update={"until": None}))
        return facility.hold(db, config, author, request, now)
    inside = facility.members(db, request.domain)
    if at is None and earlier and earlier.phase == "booked":
        return _move_end(db, author, earlier, until, inside)
    _check(db, request, at, until)
    if at is not None and earlier and earlier.phase == "held" and holds.get(db, request.domain):
        raise Refused(
            f"the booked hold of {request.domain} has begun; give only --until to move its end, or release it first"
        )
    booking = Booking(
        **request.model_dump(include={"domain", "drain", "reason", "grace"}),
        author=author,
        at=at,
        until=until,
        booked_at=now,
    )
    events.record(
        db,
        author,
        f"booked a hold of {booking.domain}{times(booking)}{because(request.reason)}",
        nodes=inside,
    )
    if at is None:
        started = facility.hold(db, config, author, request, now)
        bookings.put(db, booking.model_copy(update={"phase": "held"}))
        return started
    bookings.put(db, booking)
    if begins_at(db, config, booking) <= now and (begun := _begin(db, config, booking, now)):
        return begun
    return _waiting(db, booking, inside)


def _move_end(
    db: Connection, author: str, booking: Booking, until: float | None, inside: list[str]
) -> Moving:
    if booking.at and until and until <= booking.at:
        raise BadInput(
            f"--until must be later than {format_moment(booking.at)}, for which the domain is booked"
        )
    bookings.put(db, booking := booking.model_copy(update={"until": until}))
    events.record(db, author, f"booked a hold of {booking.domain}{times(booking)}", nodes=inside)
    return _waiting(db, booking, inside)


def _waiting(db: Connection, booking: Booking, inside: list[str]) -> Moving:
    operation = booking_ref(booking.domain).id
    return Moving(
        operation=operation, nodes=inside, grace_ends=None, deadline=_deadline(db, booking), moves=[]
    )


def _check(db: Connection, request: HoldRequest, at: float | None, until: float | None) -> None:
    """Now, since nobody may be there when the hold begins."""
    if at is None:
        return
    if until is not None and until <= at:
        raise BadInput("--until must be later than --at")
    if request.deadline is not None:
        raise BadInput("--at is the deadline; leave --deadline out")
    if request.grace is not None and not request.drain:
        raise BadInput("--grace is for a hold that empties the domain; add --drain")
    for clash in locations.stored_clashes(db) if request.drain else ():
        if clash.domain == request.domain:
            raise Refused(f"{clash.what}; {clash.advice}")


def times(booking: Booking) -> str:
    start = "empty by" if booking.drain else "from"
    parts = [f"{start} {format_moment(booking.at)}"] if booking.at else []
    parts += [f"until {format_moment(booking.until)}"] if booking.until else []
    return "".join(f", {part}" for part in parts)


def begins_at(db: Connection, config: ServerConfig, booking: Booking) -> float:
    """Early enough for the model with most replicas there to move them all, and for their requests to end."""
    if (deadline := _deadline(db, booking)) is None:
        return booking.at or booking.booked_at
    on_nodes = replicas.on_nodes(db, _nodes_in(db, booking.domain))
    there = Counter({each.id: each.model for own in on_nodes.values() for each in own}.values())
    return deadline - config.timings.finish_streams - MOVE_TAKES * max(there.values(), default=1)


def _nodes_in(db: Connection, domain: str) -> list[str]:
    try:
        return facility.members(db, domain)
    except NotFound:
        return []


def _deadline(db: Connection, booking: Booking) -> float | None:
    """A booking at short notice keeps most of its time for the moves."""
    if booking.at is None or not booking.drain:
        return None
    auto = slurm.settings(db).auto
    return booking.at - min(
        STOP_TAKES + (auto.notice if auto else STOP_TAKES), (booking.at - booking.booked_at) / 10
    )


def _begin(db: Connection, config: ServerConfig, booking: Booking, now: float) -> Moving | None:
    # After an outage of the servers, a deadline that has passed would stop replicas that have had no time to move.
    deadline = _deadline(db, booking)
    request = HoldRequest(
        **booking.model_dump(include={"domain", "drain", "reason", "grace"}),
        deadline=deadline - now if deadline is not None and deadline > now else None,
    )
    # The booking does not end a hold that somebody else has placed.
    until = None if holds.get(db, booking.domain) else booking.until
    try:
        started = facility.hold(db, config, booking.author, request, now)
    except Refused as error:
        _end(db, booking, f"the hold could not begin: {error}")
        return None
    bookings.put(db, booking.model_copy(update={"phase": "held", "until": until}))
    return started


def _end(db: Connection, booking: Booking, failure: str) -> None:
    bookings.put(db, booking.model_copy(update={"phase": "failed", "failure": failure}))


def cancel(db: Connection, author: str, domain: str) -> bool:
    """False unless there is a booking whose hold has yet to begin, or has ended."""
    booking = bookings.get(db, domain)
    if booking is None or booking.phase not in ("booked", "released"):
        return False
    bookings.put(db, booking.model_copy(update={"phase": "cancelled"}))
    events.record(db, author, f"cancelled the booked hold of {domain}", nodes=_nodes_in(db, domain))
    return True


def status(db: Connection, config: ServerConfig, domain: str, generation: int) -> BookingStatus:
    now, booking = time.time(), bookings.get(db, domain)
    if booking is None:
        return BookingStatus(generation=generation, words=f"the booked hold of {domain} is over", ended=True)
    if booking.phase in ("failed", "cancelled"):
        words = booking.failure or f"the booked hold of {domain} was cancelled"
        cancelled = booking.phase == "cancelled"
        return BookingStatus(generation=generation, words=words, ended=True, failed=True, cancelled=cancelled)
    phase, due, words = booking.phase, booking.until, f"{domain} is held{times(booking)}"
    if phase == "booked":
        due = begins_at(db, config, booking)
        words = f"a hold of {domain} is booked{times(booking)}; it begins at {format_moment(due)}"
    elif phase == "released":
        absent = sorted(nodes.silent(db).intersection(_nodes_in(db, domain)))
        due = (booking.released_at or now) + NODES_RETURN_WITHIN if absent else now
        words = f"{domain} is released" + (
            f"; waiting for {few(absent)} before rebalancing" if absent else ""
        )
    is_due = due is not None and due <= now and not clock.is_unsettled(db)
    # More replicas may come into the domain, and nodes come back, with no word to this workflow.
    look_again = now + (LOOK_SOON if phase == "released" or clock.is_unsettled(db) else LOOK_EVERY)
    return BookingStatus(
        generation=generation,
        words=words,
        phase=phase,
        is_due=is_due,
        read_at=now,
        due=min(due, look_again) if due is not None and due > now else look_again,
        facts={
            "Asked by": booking.author,
            "Reason": booking.reason,
            "To end it": f"`llmgw ctl facility release {domain}`",
        },
    )


def _due(db: Connection, config: ServerConfig, domain: str, phase: str) -> Booking | None:
    found = status(db, config, domain, 0)
    return bookings.get(db, domain) if found.is_due and found.phase == phase else None


def begin(db: Connection, config: ServerConfig, domain: str) -> None:
    if booking := _due(db, config, domain, "booked"):
        if booking.until is not None and booking.until <= time.time():
            _end(db, booking, f"{domain} was never held, because no server ran during its time")
        else:
            _begin(db, config, booking, time.time())


def release(db: Connection, config: ServerConfig, domain: str) -> None:
    if _due(db, config, domain, "held"):
        facility.release(db, SYSTEM, domain, "its booking ends")


def restore_spread(db: Connection, config: ServerConfig, domain: str) -> None:
    if _due(db, config, domain, "released"):
        rebalance.start(db, SYSTEM)
        bookings.remove(db, domain)
