"""llmgw's own NFS export and mount. Each is known by its file in /etc, and the site's are left alone."""

import re
from pathlib import Path

from llmgw.agent.slurm import mounts, owned, packages, patience, public_files
from llmgw.host import systemd
from llmgw.util.errors import BadInput, Refused, Unavailable

EXPORTS = Path("/etc/exports.d/llmgw.exports")
EXPORTED = Path("/var/lib/nfs/etab")
SERVER = "nfs-server.service"

_MARK = "# llmgw's shared path. llmgw rewrites this file, and removes it.\n"
_LOOK_SECONDS = 10


def _systemctl(*arguments: str) -> str:
    return patience.run("systemctl", *arguments, fix=f"see `journalctl -u {arguments[-1]}`", seconds=90)


def _target(client: str, path: str | Path) -> str:
    return f"[{client}]:{path}" if ":" in client else f"{client}:{path}"


def _ours() -> set[tuple[str, str]]:
    return {(row[1].partition("(")[0], row[0]) for row in mounts.fields(EXPORTS) if len(row) == 2}


def _live() -> set[tuple[str, str]]:
    return {(row[1].partition("(")[0].lower(), row[0]) for row in mounts.fields(EXPORTED) if len(row) == 2}


def _withdraw(exports: set[tuple[str, str]]) -> None:
    # One by one, because `exportfs -r` would also drop what the site exported with no file.
    for client, path in sorted(exports):
        try:
            patience.run("exportfs", "-u", _target(client, path), fix="see `exportfs -v`")
        except Unavailable:
            # It also fails for an export that has gone already.
            if (client.lower(), path) in _live():
                raise


def _options(path: Path) -> str:
    """Without the subtree check, a client's root can reach the whole file system by guessing file handles."""
    for row in mounts.fields(EXPORTS):
        if len(row) == 2 and row[0] == str(path):
            # The check changes the handles, so it would cut running jobs off from their open files.
            return row[1].partition("(")[2].rstrip(")")
    return f"rw,sync,root_squash,{'no_subtree_check' if path.is_mount() else 'subtree_check'}"


def export(path: Path, clients: list[str]) -> None:
    if point := mounts.awaited(path):
        raise Unavailable(f"{point} is in /etc/fstab and is not mounted, so {path} is not exported; mount it")
    patience.within(_LOOK_SECONDS, f"make {path}", lambda: owned.folder(path))
    path = mounts.checked(str(path.resolve()))
    packages.install("nfs-server")
    wanted, options = {(client, str(path)) for client in clients}, _options(path)
    _withdraw(_ours() - wanted)
    # A line for each client, and so none without one: a path that stands alone is exported to the world.
    lines = [f"{mounts.escaped(path)} {client}({options})\n" for client, _ in sorted(wanted)]
    public_files.put(EXPORTS, public_files.HEADER + "".join(lines))
    _systemctl("enable", "--now", SERVER)
    if wanted:
        targets = [_target(*each) for each in sorted(wanted)]
        fix = f"check that NFS can export the file system under {path}, and that the machines' names resolve"
        patience.run("exportfs", "-i", "-o", options, *targets, fix=fix)


def unexport() -> None:
    """The server goes on running, since the site may have come to use it."""
    _withdraw(_ours())
    EXPORTS.unlink(missing_ok=True)


def is_exported(path: Path, clients: list[str]) -> bool:
    # Only the path, because exportfs may record a client under another of its names.
    if not EXPORTS.exists() or (clients and not any(each == str(path) for _, each in _live())):
        return False
    return bool(patience.run("systemctl", "is-active", SERVER, fix="start it", seconds=5))


def _units() -> dict[Path, Path]:
    """llmgw's mount units, by their mount points."""
    found = {}
    for unit in systemd.UNITS.glob("*.mount"):
        text = unit.read_text(errors="replace") if unit.is_file() else ""
        if text.startswith(_MARK) and (where := re.search(r"^Where=(.*)$", text, re.MULTILINE)):
            found[Path(where[1].replace("%%", "%"))] = unit
    return found


def _mounted_on(path: Path) -> mounts.Mount | None:
    holder = mounts.holder(path)
    return holder if holder and holder.point == path else None


def _unit(path: Path, source: str) -> str:
    return (
        f"{_MARK}[Unit]\nDescription=llmgw's shared path\nStartLimitIntervalSec=0\n\n"
        f"[Mount]\nWhat={systemd.literal(source)}\nWhere={systemd.literal(path)}\nType=nfs\n"
        # `nofail` lets the machine boot while the server is down.
        "Options=rw,hard,nosuid,nodev,nofail,_netdev,retry=0\nTimeoutSec=30\n\n"
        "[Install]\nWantedBy=remote-fs.target\n"
    )


def is_mounted(path: Path, source: str | None) -> bool:
    if not (found := _mounted_on(path)):
        return False
    if unit := _units().get(path):
        return source is None or public_files.holds(unit, _unit(path, source))
    # The site's own mount may call the server by another name.
    return found.kind in ("nfs", "nfs4") and (
        source is None or Path(found.source.rpartition(":")[2]) == Path(source.rpartition(":")[2])
    )


def mount(path: Path, source: str) -> None:
    if not re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_][A-Za-z0-9_.-]*):/.*", source):
        raise BadInput(f"{source[:200]!r} is not an NFS source; write HOST:/PATH, with an IPv6 address in []")
    if is_mounted(path, source):
        return
    if (unit := _units().get(path)) and not public_files.holds(unit, _unit(path, source)):
        _remove(path, unit)
    if found := _mounted_on(path):
        raise Refused(
            f"{found.source} is mounted on {path}, and mounting {source} would hide it; unmount it, choose "
            "another path, or if it is the shared one, give the path with neither --server nor --nfs"
        )
    patience.within(_LOOK_SECONDS, f"make {path}", lambda: _make_point(path, source))
    packages.install("nfs-client")
    name = patience.run("systemd-escape", "--path", "--suffix=mount", path, fix="check systemd").strip()
    if (systemd.UNITS / name).exists() and path not in _units():
        raise Refused(f"{systemd.UNITS / name} is not llmgw's; start it, remove it, or choose another path")
    public_files.put(systemd.UNITS / name, _unit(path, source))
    _systemctl("enable", name)
    try:
        _systemctl("start", name)
    except Unavailable:
        raise Unavailable(
            f"cannot mount {source} on {path}: {' '.join(systemd.journal_tail(name, 4).split())[-400:]}; "
            "check that the server runs, exports it to this machine, and can be reached on port 2049"
        ) from None


def _make_point(path: Path, source: str) -> None:
    if path.resolve() != path:
        raise Refused(f"{path} leads through a link, and systemd mounts on none; use {path.resolve()}")
    owned.folder(path)
    if any(path.iterdir()):
        raise Refused(
            f"{path} is not empty, and mounting {source} would hide its files; move them, or choose another path"
        )


def unmount(but: Path | None) -> None:
    for path, unit in _units().items():
        if path != but:
            _remove(path, unit)


def _remove(path: Path, unit: Path) -> None:
    _systemctl("disable", unit.name)
    if _mounted_on(path):
        # Not `systemctl stop`, which would first stop every service that needs the path.
        fix = (
            f"llmgw never forces it, so end what uses {path} (`fuser -vm` lists it), or bring its server back"
        )
        patience.run("umount", "--no-canonicalize", path, fix=fix, seconds=30)
    unit.unlink()
    _systemctl("daemon-reload")
