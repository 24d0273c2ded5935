"""What `node add` remembers: how each address was reached, which node it is, and what fabrics are called."""

from typing import Any

from sqlalchemy import Connection, delete, select, update

from llmgw.proto.base import Message
from llmgw.proto.onboarding import Login, onboard_ref
from llmgw.store import operations
from llmgw.store.database import find, upsert
from llmgw.store.tables import fabric_names, machines


class Machine(Message):
    """Records how `node add` reached one address, and which node it became."""

    address: str
    login: Login
    node: str | None = None
    boot_id: str | None = None


def _find(db: Connection, *conditions: Any) -> list[Machine]:
    return find(db, Machine, select(machines).where(*conditions).order_by(machines.c.address))


def get(db: Connection, address: str) -> Machine | None:
    return next(iter(_find(db, machines.c.address == address)), None)


def named(db: Connection, node: str) -> list[Machine]:
    return _find(db, machines.c.node == node)


def onboarding_of(db: Connection, node: str) -> str | None:
    """The id of the operation that is adding the node."""
    found = operations.among(db, [onboard_ref(machine.address).id for machine in named(db, node)])
    return next((each.id for each in found if each.state == "running"), None)


def booted_as(db: Connection, boot_id: str) -> list[Machine]:
    return _find(db, machines.c.boot_id == boot_id)


def save(db: Connection, machine: Machine) -> None:
    """A node has one address: the last that it was added at."""
    if machine.node:
        db.execute(update(machines).filter_by(node=machine.node).values(node=None, boot_id=None))
    upsert(db, machines, {"address": machine.address}, **machine.model_dump(mode="json", exclude={"address"}))


def forget(db: Connection, node: str) -> None:
    db.execute(delete(machines).filter_by(node=node))


def fabric_name(db: Connection, identity: str | None) -> str | None:
    """A fabric that could not be identified is never taken for a known one."""
    return db.scalar(select(fabric_names.c.name).filter_by(identity=identity)) if identity else None


def name_fabric(db: Connection, identity: str | None, name: str | None) -> None:
    if identity and name:
        upsert(db, fabric_names, {"identity": identity}, name=name)
