"""The uids and gids that this machine's own users and groups have. Slurm knows a job's user only by those numbers."""

import grp
import pwd
from contextlib import suppress

from llmgw.agent.slurm import users
from llmgw.agent.slurm.user_files import Tables
from llmgw.proto.accounts import why_unsafe
from llmgw.proto.slurm_node import MOST_TAKEN_IDS, DesiredUsers, TakenId


def _shown(name: str) -> str:
    """The files may hold bytes that are no UTF-8."""
    return name.encode(errors="replace").decode()[:256]


def local(setup: DesiredUsers | None) -> list[TakenId]:
    """From the files alone, so it never waits for a directory server."""
    if setup is None:
        return []
    tables, ours = Tables(), users.uids()
    found = [
        TakenId(number=int(row[2]), kind="user" if table is tables.passwd else "group", name=_shown(name))
        for table in (tables.passwd, tables.group)
        for name, row in table.by_name.items()
        if name not in ours
        and len(row) > 2
        and row[2].isdecimal()
        and not why_unsafe(int(row[2]), int(row[2]))
    ]
    return sorted(found, key=lambda each: each.number)[:MOST_TAKEN_IDS]


def clashes(setup: DesiredUsers | None) -> list[TakenId]:
    """Asks the name service, so that LDAP's users count too. One with the account's own login is its holder."""
    if setup is None:
        return []
    found, ours = [], users.uids()
    for user in setup.users:
        if user.locked or ours.get(user.login) == user.uid:
            continue
        with suppress(KeyError):
            if (name := pwd.getpwuid(user.uid).pw_name) != user.login:
                found.append(TakenId(number=user.uid, kind="user", name=_shown(name)))
                continue
        with suppress(KeyError):
            if (name := grp.getgrgid(user.uid).gr_name) != user.login:
                found.append(TakenId(number=user.uid, kind="group", name=_shown(name)))
    return found[:MOST_TAKEN_IDS]
