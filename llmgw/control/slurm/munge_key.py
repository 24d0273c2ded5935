"""The munge key, which changes whenever a machine leaves Slurm.

munge knows one key at a time, and Slurm gives up the jobs of a node that it cannot talk to. So the change waits
until the controller and every node that may have jobs have answered, and all then switch at the same moment.
"""

import hmac
import time

from sqlalchemy import Connection

from llmgw.proto.slurm import SlurmSettings
from llmgw.proto.slurm_node import DesiredSetup, SlurmReport
from llmgw.store import events, slurm
from llmgw.store.operations import SYSTEM

NOTICE = 8.0
NOTICE_PER_MACHINE = 0.1
"""Seconds for the machines to fetch the new key before they switch to it."""


def add_to(setup: DesiredSetup, secret: str) -> DesiredSetup:
    """The key is never stored. Number 0 is the key that a cluster starts with."""
    if setup.existing:
        return setup
    label = b"munge %d" % setup.key_number if setup.key_number else b"munge"
    return setup.model_copy(update={"munge_key": hmac.digest(secret.encode(), label, "sha512").hex()})


def _notice(machines: int) -> float:
    return NOTICE + NOTICE_PER_MACHINE * machines


def seconds_left(settings: SlurmSettings, machines: int) -> float:
    left = settings.key_from - time.time()
    # More than any notice means that the clock was wrong when the moment was set.
    return left if 0 < left <= 2 * _notice(machines) else 0


def left(db: Connection, *ids: str) -> None:
    """Call it when machines have lost a role in Slurm. One that has another role keeps the key."""
    settings = slurm.settings(db)
    if set(ids) - {settings.controller, settings.shared and settings.shared.server, *slurm.members(db, ids)}:
        must_change(db)


def must_change(db: Connection) -> None:
    settings = slurm.settings(db)
    if settings.controller and not settings.existing:
        slurm.configure(db, key_due=True)


def change(db: Connection, machines: int) -> None:
    now = time.time()
    # From the clock, so that a restored store never comes to a number that was used before.
    number = max(int(now * 1000), slurm.settings(db).key_number + 1)
    slurm.configure(db, key_number=number, key_from=now + _notice(machines), key_due=False)
    events.record(db, SYSTEM, "changed Slurm's munge key, because a machine has left")


def follow_report(db: Connection, id: str, report: SlurmReport) -> None:
    """A restored store takes over the controller's later key. Its own is known to machines that have left."""
    settings = slurm.settings(db)
    if id == settings.controller and (report.key_number or 0) > settings.key_number:
        slurm.configure(db, key_number=report.key_number)
