"""Runs scripts as root over one ssh connection."""

import asyncio
import secrets
import shlex
from collections.abc import AsyncIterable
from contextlib import suppress
from dataclasses import dataclass, field

import asyncssh

from llmgw.util.errors import Refused, Unavailable

MOST_OUTPUT = 2**20
TIMEOUT = 60.0


def _excerpt(text: str) -> str:
    return " ".join(text.split())[-600:]


@dataclass
class Shell:
    """Runs scripts as root on one machine, with sudo if the login is another user's."""

    connection: asyncssh.SSHClientConnection
    address: str
    local_address: str
    """The server's own, on the way to this machine."""
    notes: list[str]
    _sudo: list[str] | None = field(default=None, init=False)

    @property
    def user(self) -> str:
        return str(self.connection.get_extra_info("username"))

    async def as_root(
        self,
        script: str,
        *arguments: object,
        stdin: bytes | AsyncIterable[bytes] = b"",
        timeout: float = TIMEOUT,
    ) -> str:
        """Values go in as `arguments`, never as part of `script`, so they stay text."""
        if self._sudo is None:
            self._sudo = await self._way_to_root()
        status, output, errors = await self._run(self._sudo, script, arguments, stdin, timeout)
        if output is None:
            raise Refused(self._no_sudo(errors))
        if status and ("No space left" in errors or "quota exceeded" in errors):
            raise Refused(
                f"the disk of {self.address} is full ({_excerpt(errors)[-200:]}); free space under /opt and /var"
            )
        if status:
            raise Refused(_excerpt(errors) or f"a command on {self.address} ended with status {status}")
        return output

    async def _way_to_root(self) -> list[str]:
        _, output, said = await self._run([], "id -u", (), b"", TIMEOUT)
        if output is None:
            raise Refused(
                f"{self.address} let {self.user} in, but showed a banner in place of a shell: "
                f'"{_excerpt(said)}". Do what it says, or log in as another user with USER@ADDRESS'
            )
        return [] if output.strip() == "0" else ["sudo", "-n"]

    def _no_sudo(self, said: str) -> str:
        rule = shlex.quote(f"{self.user} ALL=(ALL) NOPASSWD: ALL")
        if "not found" in said:
            return f"{self.address} has no sudo; install it, or log in as root"
        if "tty" in said and "password" not in said:
            return f"sudo on {self.address} wants a terminal; remove `Defaults requiretty` with visudo"
        wants = "wants a password" if "password" in said else f'refuses ("{_excerpt(said)}")'
        return (
            f"sudo on {self.address} {wants} for {self.user}; as root there, run "
            f"`echo {rule} > /etc/sudoers.d/llmgw`, or log in as root"
        )

    async def _run(
        self,
        prefix: list[str],
        script: str,
        arguments: tuple[object, ...],
        stdin: bytes | AsyncIterable[bytes],
        timeout: float,
    ) -> tuple[int | None, str | None, str]:
        """The status, the script's output, and the errors. The output is None if the script never began."""
        mark = secrets.token_hex(8)
        # One line, because the login shell may be csh. The mark parts the output from what profiles print.
        line = f"echo {mark}; export LC_ALL=C PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin; {' '.join(script.split())}"
        command = shlex.join([*prefix, "sh", "-c", line, "llmgw", *map(str, arguments)])
        try:
            async with asyncio.timeout(timeout):
                process = await self.connection.create_process(command, encoding=None, request_pty=False)
                out, err, _ = await asyncio.gather(
                    _read(process.stdout), _read(process.stderr), _feed(process, stdin)
                )
                await process.wait_closed()
        except TimeoutError:
            raise Refused(
                f"a command on {self.address} did not end in {timeout:g} s; does a banner or a profile wait for input?"
            ) from None
        except (asyncssh.Error, OSError) as error:
            raise Unavailable(f"lost the connection to {self.address}: {error}") from None
        if process.returncode is None:
            raise Unavailable(f"lost the connection to {self.address}")
        before, began, output = out.partition(mark + "\n")
        if not began:
            return process.returncode, None, before + err
        note = f'warning: a banner on login was ignored ("{_excerpt(before)[:80]}"); keep it to interactive shells'
        if before.strip() and note not in self.notes:
            self.notes.append(note)
        return process.returncode, output, err


async def _read(stream: "asyncssh.SSHReader[bytes]") -> str:
    content = b""
    while chunk := await stream.read(2**16):
        content = (content + chunk)[-MOST_OUTPUT:]
    return content.decode(errors="replace")


async def _feed(process: "asyncssh.SSHClientProcess[bytes]", data: bytes | AsyncIterable[bytes]) -> None:
    # A script that has failed stops reading, and its errors say why.
    with suppress(BrokenPipeError):
        if isinstance(data, bytes):
            process.stdin.write(data)
        else:
            async for chunk in data:
                process.stdin.write(chunk)
                await process.stdin.drain()
        process.stdin.write_eof()
