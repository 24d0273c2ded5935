"""Trust on first use: a new host key is recorded and shown, and a changed one is refused."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

import asyncssh

from llmgw.util.files import private_dir

SYSTEM_FILE = Path("/etc/ssh/ssh_known_hosts")


class HostKeys(asyncssh.SSHClient):
    """Checks one host's ssh key against the known ones, and records it if the host is new."""

    def __init__(self, files: list[Path], name: str, port: int) -> None:
        """New keys go into the first of `files`."""
        self._files = files
        self._entry = name if port == 22 else f"[{name}]:{port}"
        self.recorded: str | None = None
        self.refusal: str | None = None
        self._holders: list[Path] = []

    def known(self) -> tuple[list[asyncssh.SSHKey], list[asyncssh.SSHKey], list[asyncssh.SSHKey]]:
        """The keys, authorities and revoked keys for this host. Like ssh, it passes over lines it cannot read."""
        found: tuple[list[asyncssh.SSHKey], list[asyncssh.SSHKey], list[asyncssh.SSHKey]] = ([], [], [])
        for file in self._files:
            entries = asyncssh.SSHKnownHosts()
            for line in file.read_text(errors="replace").splitlines() if file.is_file() else ():
                with suppress(ValueError):
                    entries.load(line)
            # Asked by the whole entry: asked by port, asyncssh falls back to port 22's key, which may be
            # another machine's.
            matched = entries.match(self._entry, "", None)
            if matched[0]:
                self._holders.append(file)
            for into, keys in zip(found, matched[:3], strict=True):
                into.extend(keys)
        return found

    @property
    def was_known(self) -> bool:
        return bool(self._holders)

    def changed(self, now: str) -> str:
        forget = shlex.join(["ssh-keygen", "-R", self._entry, "-f", str(self._holders[0])])
        return (
            f"the host key of {self._entry} has changed: it is now {now}. Someone may be in between. "
            f"If the machine was rebuilt, run `{forget}` on the server and add it again"
        )

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        """Called only for a key that is not among the known ones."""
        shown = f"{key.get_algorithm()} {key.get_fingerprint()}"
        if self.was_known:
            self.refusal = self.changed(shown)
            return False
        file = self._files[0]
        algorithm, encoded = key.export_public_key().decode().split()[:2]
        try:
            private_dir(file.parent)
            with open(file, "a+b", opener=lambda path, flags: os.open(path, flags, 0o644)) as known:
                known.seek(max(0, known.tell() - 1))
                gap = "" if known.read(1) in (b"", b"\n") else "\n"
                known.write(f"{gap}{self._entry} {algorithm} {encoded}\n".encode())
        except OSError as error:
            self.refusal = (
                f"cannot record its host key in {file} ({error.strerror}); name another --known-hosts"
            )
            return False
        self.recorded = f"new host key for {self._entry}: {shown}, recorded in {file}"
        return True
