"""Connects as `ssh` would for the server's user, and says in plain words why it could not."""

import asyncio
import errno
import getpass
import shlex
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.config import SSHClientConfig

from llmgw.clients.ssh.host_keys import SYSTEM_FILE, HostKeys
from llmgw.clients.ssh.shell import Shell
from llmgw.host.network import own_address
from llmgw.proto.onboarding import AddOptions, Login, Target
from llmgw.util.errors import LlmgwError, Refused

CONNECT_TIMEOUT = 15.0
MOST_JUMPS = 8
_SYSTEM_CONFIG = Path("/etc/ssh/ssh_config")
# A bastion's sshd drops logins beyond ten at a time.
_logging_in = asyncio.Semaphore(8)


@asynccontextmanager
async def logged_in(address: str, options: AddOptions) -> AsyncIterator[Shell]:
    async with AsyncExitStack() as stack:
        dialler = _Dialler(options, stack)
        try:
            async with _logging_in:
                connection = await dialler.connect(
                    Target.parse(address), options.login, options.caller, None, 0
                )
            yield Shell(connection, address, dialler.local_address or own_address(), dialler.notes)
        except LlmgwError as error:
            # A host key is new only once, so it must be shown even if the login or a command then fails.
            error.args = ("\n".join([str(error), *dialler.notes]),)
            raise


def _config_files() -> list[Path]:
    return [path for path in (Path.home() / ".ssh" / "config", _SYSTEM_CONFIG) if path.is_file()]


def _paths(listed: Any) -> list[Path]:
    return [Path(each).expanduser() for each in listed or ()]


class _Dialler:
    """Opens an ssh connection, through any jump hosts.

    asyncssh's own ProxyJump would give a jump host neither the host key rule nor the agent.
    """

    def __init__(self, options: AddOptions, stack: AsyncExitStack) -> None:
        self._options = options
        self._stack = stack
        self.notes: list[str] = []
        self.local_address: str | None = None

    async def connect(
        self,
        target: Target,
        login: Login,
        fallback: str | None,
        via: asyncssh.SSHClientConnection | None,
        depth: int,
    ) -> asyncssh.SSHClientConnection:
        port: Any = target.port or ()
        try:
            config = await asyncio.to_thread(
                SSHClientConfig.load,
                None,
                _config_files(),
                False,
                False,
                False,
                getpass.getuser(),
                login.user or (),
                target.host,
                port,
            )
        except (ValueError, OSError) as error:
            raise Refused(f"cannot read the server's ssh configuration: {error}") from None
        if via is None and (jumps := config.get("ProxyJump")):
            via = await self._through(str(jumps), depth)
        user = str(login.user or config.get("User") or fallback or getpass.getuser())
        if self._options.login.known_hosts:
            files = [self._options.login.known_hosts]
        else:
            files = _paths(config.get("UserKnownHostsFile")) or [Path.home() / ".ssh" / "known_hosts"]
            files += _paths(config.get("GlobalKnownHostsFile")) or [SYSTEM_FILE]
        host, port = str(config.get("Hostname", target.host)), int(str(config.get("Port", 22)))
        host_keys = HostKeys(files, str(config.get("HostKeyAlias", host)), port)
        agent = (
            self._options.ssh_agent
            if self._options.ssh_agent and self._options.ssh_agent.is_socket()
            else None
        )
        keys = self._keys(_paths(config.get("IdentityFile")), with_agent=agent is not None)
        where = f"{host} port {port}" + (" (a jump host)" if depth else "")
        try:
            connection = await asyncssh.connect(
                target.host,
                target.port or (),
                username=user,
                config=_config_files(),
                tunnel=via,
                client_factory=lambda: host_keys,
                known_hosts=await asyncio.to_thread(host_keys.known),
                client_keys=keys or (),
                ignore_encrypted=True,
                agent_path=str(agent) if agent else (),
                agent_forwarding=False,
                connect_timeout=CONNECT_TIMEOUT,
                keepalive_interval=15,
            )
        except asyncssh.PermissionDenied:
            raise Refused(_denied(user, where, login, keys, agent)) from None
        except asyncssh.KeyExchangeFailed as error:
            other_kind = host_keys.was_known and "host key" in error.reason.lower()
            raise Refused(
                host_keys.changed("of another kind") if other_kind else f"{where}: {error.reason}"
            ) from None
        except (asyncssh.Error, OSError, ValueError) as error:
            raise Refused(host_keys.refusal or _unreachable(where, error)) from None
        finally:
            if host_keys.recorded:
                self.notes.append(host_keys.recorded)
        self._stack.callback(connection.abort)
        if via is None and not config.get("ProxyCommand"):
            self.local_address = connection.get_extra_info("sockname")[0]
        return connection

    async def _through(self, jumps: str, depth: int) -> asyncssh.SSHClientConnection | None:
        if depth >= MOST_JUMPS:
            raise Refused(
                "ProxyJump in the server's ssh configuration goes round in a circle; exempt the jump host"
            )
        via = None
        for jump in jumps.split(","):
            try:
                target = Target.parse(jump)
                login = Login(user=target.user)
            except ValueError:
                raise Refused(f"ProxyJump {jump!r} is not [user@]host[:port]") from None
            via = await self.connect(target, login, None, via, depth + 1)
        return via

    def _keys(self, configured: list[Path], *, with_agent: bool) -> list[str]:
        identity = self._options.login.identity
        if identity is not None:
            try:
                asyncssh.read_private_key(identity)
            except OSError as error:
                raise Refused(f"the server cannot read --identity {identity}: {error.strerror}") from None
            except ValueError as error:
                if "assphrase" not in str(error):
                    raise Refused(
                        f"--identity {identity} is not a private key; name the file without .pub"
                    ) from None
                if not with_agent:
                    raise Refused(
                        f"{identity} has a passphrase; load it with `ssh-add`, and try again"
                    ) from None
        return [str(path) for path in ([identity] if identity else []) + configured if path.is_file()]


def _denied(user: str, where: str, login: Login, keys: list[str], agent: Path | None) -> str:
    """sshd gives one answer for an unknown user and for a wrong key, so the likelier cause comes first."""
    tried = ", ".join(keys) or f"the default keys in {Path.home() / '.ssh'}"
    if agent:
        tried += " and your ssh-agent"
    key_fix = f"put the public key into {shlex.quote(user)}'s ~/.ssh/authorized_keys, or name another with --identity"
    user_fix = "write USER@ADDRESS or use --ssh-user"
    if login.user is None:
        return (
            f"{where} did not let {user} in, and no user was named. If that is the wrong user, {user_fix}. "
            f"If it is right, the key was refused (tried {tried}): {key_fix}"
        )
    return (
        f"{where} refused the key for user {user} (tried {tried}): {key_fix}. "
        f"If the machine has no user {user}, {user_fix} with the right one"
    )


def _unreachable(where: str, error: Exception) -> str:
    if isinstance(error, socket.gaierror):
        return f"the server cannot resolve the name of {where}; check its spelling, or give the IP address"
    if isinstance(error, TimeoutError):
        return f"{where} gave no ssh answer in {CONNECT_TIMEOUT:g} s; check that it is on, the port, and the firewall"
    if (
        isinstance(error, ConnectionRefusedError)
        or "refused" in str(error)
        or f"Errno {errno.ECONNREFUSED}" in str(error)
    ):
        return f"{where} is closed (connection refused); start sshd there, or write ADDRESS:PORT"
    if isinstance(error, OSError) and error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
        return f"there is no route to {where}; check the address, and that the machine is on"
    if isinstance(error, asyncssh.DisconnectError) and "too many authentication" in error.reason.lower():
        return f"{where} refused every key until it hung up; name the right one with --identity and IdentitiesOnly"
    return f"cannot log in to {where}: {error}; try `ssh` to it by hand as the server's user"
