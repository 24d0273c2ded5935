"""Accounts as Linux users.

A user is llmgw's if the last part of its GECOS, which only root can set, says so. That mark is written in
one step with the user, and outlives the agent's own files.
"""

import grp
import pwd
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from llmgw.agent.slurm import homes, mounts, owned, ssh_access, user_files
from llmgw.agent.slurm.user_files import Tables
from llmgw.proto.accounts import UIDS, why_unsafe
from llmgw.proto.slurm_node import DesiredUsers, UnixUser
from llmgw.slurm import conf
from llmgw.util.files import explain, write_atomic

MARK = ",llmgw"
MAX_NOTES = 10
CHOSEN = Path(conf.HOME, "chosen-uids")
"""LOGIN:UID of each user that llmgw has made outside its default range, where the site's own users are too."""
SUBORDINATE = (Path("/etc/subuid"), Path("/etc/subgid"))

_SHELL, _NO_SHELL = "/bin/bash", "/usr/sbin/nologin"
_REMOVED, _SHUT_OUT = "1", "2"
"""The days of expiry for a removed account, and for one that may not log in here."""
_K = TypeVar("_K")
_V = TypeVar("_V")


def converge(setup: DesiredUsers | None, state: Path, may_log_in: bool = True) -> list[str]:
    """Returns notes on what was left alone."""
    if setup is None:
        return []
    folder = mounts.checked(setup.homes)
    try:
        active, notes = _write(setup.users, folder, may_log_in)
        notes = ssh_access.converge(active, state) + notes
        if setup.makes_homes:
            notes += homes.make(active, folder, state)
    except OSError as error:
        raise explain(error) from error
    if len(notes) > MAX_NOTES:
        notes[MAX_NOTES - 1 :] = [f"and {len(notes) - MAX_NOTES + 1} more notes on accounts"]
    return notes


def allow_logins(allowed: bool) -> None:
    """For all of llmgw's users, by their expiry. sshd, cron and su all heed that, with no reload."""
    if _change_logins(Tables(), allowed):
        with user_files.editing() as tables:
            _change_logins(tables, allowed)


def _change_logins(tables: Tables, allowed: bool) -> bool:
    """An expiry that the site has set, or that of a removed account, stays."""
    old, new = (_SHUT_OUT, "") if allowed else ("", _SHUT_OUT)
    secrets = (tables.shadow.by_name.get(login, []) for login in _ours(tables))
    changing = [secret for secret in secrets if secret[7:8] == [old]]
    for secret in changing:
        secret[7] = new
    return bool(changing)


def lock(logins: list[str]) -> None:
    """Those of them that are llmgw's users."""
    try:
        if logins and _ours(Tables()).keys() & logins:
            with user_files.editing() as tables:
                for login in _ours(tables).keys() & logins:
                    _lock(tables, login)
                    (ssh_access.KEYS / login).unlink(missing_ok=True)
    except OSError as error:
        raise explain(error) from error


def remove_all() -> None:
    """Their files stay."""
    # passwd says which users are llmgw's, so it goes in a second step, which a repeat would still find.
    with user_files.editing() as tables:
        logins = list(_ours(tables))
        for name in (*logins, ssh_access.GROUP):
            for table in (tables.shadow, tables.group, tables.gshadow):
                table.remove(name)
    with user_files.editing() as tables:
        for login in logins:
            tables.passwd.remove(login)
    with suppress(OSError):
        CHOSEN.unlink()
        CHOSEN.parent.rmdir()


def uids() -> dict[str, int]:
    """Of llmgw's users, by login. One that the site has given another uid does not count."""
    chosen = _chosen()
    return {login: int(row[2]) for login, row in _ours(Tables()).items() if _has_given_uid(row, chosen)}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except FileNotFoundError:
        return []


def _chosen() -> set[str]:
    return set(_lines(CHOSEN))


def _has_given_uid(row: list[str], chosen: set[str]) -> bool:
    return row[2].isdecimal() and (int(row[2]) in UIDS or f"{row[0]}:{row[2]}" in chosen)


def _record_chosen(users: list[UnixUser]) -> None:
    known = _chosen()
    if new := {f"{user.login}:{user.uid}" for user in users if user.uid not in UIDS} - known:
        owned.folder(CHOSEN.parent)
        write_atomic(CHOSEN, "".join(f"{line}\n" for line in sorted(known | new)))


def removed_uids() -> set[int]:
    secrets = Tables().shadow.by_name
    return {uid for login, uid in uids().items() if secrets.get(login, [])[7:8] == [_REMOVED]}


def _write(users: list[UnixUser], folder: Path, may_log_in: bool) -> tuple[list[UnixUser], list[str]]:
    # Before the lock is taken, because a directory server can be slow to answer.
    made = _ours(Tables())
    clashes = {user.login: _clash(user) for user in users if user.login not in made and not user.locked}
    active, notes = [], []
    with user_files.editing() as tables:
        ours = _ours(tables)
        for user in users:
            if user.login in ours:
                uid = ours[user.login][2]
                clash = None if uid == str(user.uid) else f"an earlier account of that name has uid {uid}"
            elif user.login in tables.passwd.by_name:
                clash = "a user of that name exists that llmgw did not make"
            else:
                clash = clashes.get(user.login, "its user was deleted a moment ago")
            if user.locked:
                continue
            if clash:
                notes.append(f"account {user.login} is not set up here: {clash}")
            else:
                _set_up(tables, user, folder)
                active.append(user)
        _record_chosen(active)
        logins = [user.login for user in active]
        for login in ours.keys() - set(logins):
            _lock(tables, login)
        if logins or ssh_access.GROUP in tables.group.by_name:
            _gather(tables, logins)
        _change_logins(tables, may_log_in)
    return active, notes


def _ours(tables: Tables) -> dict[str, list[str]]:
    users = {name: row for name, row in tables.passwd.by_name.items() if len(row) == 7}
    # `usermod --comment` wipes the mark. Unless it is put back, removing the account would lock nobody.
    chosen = _chosen()
    for login in tables.group.by_name.get(ssh_access.GROUP, [""])[-1].split(","):
        row = users.get(login)
        if row and _has_given_uid(row, chosen) and not row[4].endswith(MARK):
            row[4] = f"{row[4].partition(',')[0]},,,{MARK}"
    return {name: row for name, row in users.items() if row[4].endswith(MARK)}


def _find(lookup: Callable[[_K], _V], key: _K) -> _V | None:
    with suppress(KeyError):
        return lookup(key)
    return None


def _clash(user: UnixUser) -> str | None:
    """Asks the name service and not the files, so that LDAP's users count too."""
    if why := why_unsafe(user.uid, user.uid):
        return why
    if _find(pwd.getpwnam, user.login):
        return "a user of that name exists that llmgw did not make"
    if _find(grp.getgrnam, user.login):
        return "a group of that name exists that llmgw did not make"
    if other := _find(pwd.getpwuid, user.uid):
        return f"the user {other.pw_name} has its uid {user.uid}"
    if group := _find(grp.getgrgid, user.uid):
        return f"the group {group.gr_name} has its gid {user.uid}"
    for path in SUBORDINATE:
        for line in _lines(path):
            lent = re.fullmatch(r"([^:]+):(\d+):(\d+)", line)
            if lent and 0 <= user.uid - int(lent[2]) < int(lent[3]):
                return f"{path} lets {lent[1]} act as {user.uid}"
    return None


def _set_up(tables: Tables, user: UnixUser, folder: Path) -> None:
    login, uid = user.login, str(user.uid)
    # A colon ends the field, a comma the name, and `&` stands for the login.
    name = " ".join(re.sub(r"[:,\x00-\x1f\x7f-\x9f]", " ", user.name).replace("&", "+").split())
    row = tables.passwd.row(login, "x", uid, uid, f",,,{MARK}", "", _SHELL)
    row[4] = f"{name},{row[4].partition(',')[2]}"
    row[5] = str(folder / login)
    # `*` matches no password. With `!`, an sshd that does without PAM would refuse keys as well.
    secret = tables.shadow.row(login, "*", "", "", "", "", "", "", "")
    if secret[7] == _REMOVED:
        secret[1], secret[7] = "*", ""
        row[6] = _SHELL
    tables.group.row(login, "x", uid, "")
    tables.gshadow.row(login, "!", "", "")


def _lock(tables: Tables, login: str) -> None:
    """The expiry is what refuses the keys that a user put in their own home."""
    secret = tables.shadow.row(login, "!", "", "", "", "", "", "", "")
    secret[1], secret[7] = "!", _REMOVED
    tables.passwd.by_name[login][6] = _NO_SHELL


def _gather(tables: Tables, logins: list[str]) -> None:
    """The group owns no files, so its gid may differ between machines."""
    gid = next(each for each in range(UIDS.start - 1, 0, -1) if not _find(grp.getgrgid, each))
    tables.group.row(ssh_access.GROUP, "x", str(gid), "")[3] = ",".join(logins)
    tables.gshadow.row(ssh_access.GROUP, "!", "", "")[3] = ",".join(logins)
