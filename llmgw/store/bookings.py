"""Holds that begin or end at a given time. Their times go by the calendar, so a jump of the clock moves none."""

from sqlalchemy import Connection, delete, select

from llmgw.proto.maintenance import Booking, booking_ref
from llmgw.store import operations, wakeups
from llmgw.store.database import upsert
from llmgw.store.tables import bookings
from llmgw.store.wakeups import Changed


def every(db: Connection) -> list[Booking]:
    rows = db.scalars(select(bookings.c.booking).order_by(bookings.c.domain))
    return [Booking.model_validate(row) for row in rows]


def get(db: Connection, domain: str) -> Booking | None:
    found = db.scalar(select(bookings.c.booking).filter_by(domain=domain))
    return Booking.model_validate(found) if found else None


def put(db: Connection, booking: Booking) -> None:
    upsert(db, bookings, {"domain": booking.domain}, booking=booking.model_dump(mode="json"))
    operations.request(db, booking_ref(booking.domain), booking.author)
    wakeups.notify(db, Changed.BOOKING, booking.domain)


def remove(db: Connection, domain: str) -> None:
    db.execute(delete(bookings).filter_by(domain=domain))
    wakeups.notify(db, Changed.BOOKING, domain)
