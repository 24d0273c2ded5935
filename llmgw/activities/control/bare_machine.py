"""What is done on a machine before it has llmgw, and so no Python: in POSIX shell, over ssh."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from llmgw.artifacts.bundle import Bundle
from llmgw.config import yamlfile
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.files import Blob, OnTransfer, Transfer
from llmgw.proto.onboarding import AGENT_CONFIG, INSTALL_ROOT
from llmgw.util.errors import Refused
from llmgw.util.files import CHUNK
from llmgw.util.readable import format_size

if TYPE_CHECKING:
    from llmgw.clients.ssh.shell import Shell

OLDEST_GLIBC = (2, 28)
_PLATFORMS: dict[str, Literal["linux-64", "linux-aarch64"]] = {
    "x86_64": "linux-64",
    "aarch64": "linux-aarch64",
}
_UPLOAD_PATIENCE = 3600.0

_SURVEY = """
    echo "system=$(uname -s)"; echo "processor=$(uname -m)"; echo "hostname=$(uname -n)";
    echo "machine_id=$(cat /etc/machine-id)"; echo "boot_id=$(cat /proc/sys/kernel/random/boot_id)";
    echo "glibc=$(getconf GNU_LIBC_VERSION)"; [ -d /run/systemd/system ] && echo systemd=yes;
    for tool in tar gzip sha256sum; do command -v $tool >/dev/null || echo lacks=$tool; done; echo ---;
    if [ -e "$1" ]; then base64 "$1"; fi
"""
_ROOM = """
    set -e; umask 022; mkdir -p "$1/releases"; cd "$1/releases";
    find . -maxdepth 1 -name '.upload.*' -mmin +2 -exec rm -rf {} +;
    if [ -d "$2" ]; then echo present; else stat -f -c '%a %S' .; fi
"""
_RECEIVE = """
    set -e; umask 022; work=$(mktemp -d "$1/releases/.upload.XXXXXX"); trap 'rm -rf "$work"' EXIT;
    trap 'exit 1' HUP PIPE TERM; cd "$work"; cat >file;
    if [ "$(sha256sum <file | head -c 64)" = "$2" ]; then :;
    else echo "the upload arrived damaged; try again" >&2; exit 1; fi;
"""
# The folder gets its name only when it is whole and on disk, so a name that exists can be trusted.
_UNPACK = """
    mkdir tree; tar -xzf file -C tree; sync -f tree; mv -T tree "$1/releases/$3" || [ -d "$1/releases/$3" ]
"""
_KEEP = """chmod 755 file; mv -f file "$3" """
_SWITCH = """
    set -e; cd "$1"; ln -sfn "releases/$2" "current.$$"; mv -T "current.$$" current;
    "releases/$2/bin/python" -I -m llmgw.host.command_links "$1" || true
"""


@dataclass(frozen=True)
class Survey:
    """What a login finds on a machine that may not have llmgw yet."""

    platform: Literal["linux-64", "linux-aarch64"]
    hostname: str
    machine_id: str
    boot_id: str
    config: AgentConfig | None


async def survey(shell: "Shell") -> Survey:
    """Refuses a machine that the bundle could not even run doctor on."""
    head, _, config = (await shell.as_root(_SURVEY, AGENT_CONFIG)).partition("---\n")
    facts = {key: value[:256] for key, _, value in (line.partition("=") for line in head.splitlines())}
    where, platform = shell.address, _PLATFORMS.get(facts.get("processor", ""))
    if facts.get("system") != "Linux" or platform is None or not facts.get("boot_id"):
        raise Refused(
            f"{where} is {facts.get('system')} on {facts.get('processor')}; a node is Linux on x86-64 or aarch64"
        )
    glibc = re.fullmatch(r"glibc (\d{1,3})\.(\d{1,3}).*", facts.get("glibc", ""))
    if glibc is None or (int(glibc[1]), int(glibc[2])) < OLDEST_GLIBC:
        raise Refused(
            f"{where} has {facts.get('glibc') or 'no glibc'}; use a distribution with glibc 2.28 or later"
        )
    if "systemd" not in facts:
        raise Refused(
            f"{where} does not run systemd; use `llmgw node issue`, and start the agent your own way"
        )
    if "lacks" in facts:
        raise Refused(f"{where} has no {facts['lacks']}; install it with the machine's package manager")
    earlier = None
    if config.strip():
        name = f"{where}:{AGENT_CONFIG}"
        earlier = yamlfile.parse(base64.b64decode(config), AgentConfig, name=name, folder=AGENT_CONFIG.parent)
    return Survey(platform, facts.get("hostname", ""), facts.get("machine_id", ""), facts["boot_id"], earlier)


async def _chunks(file: Path, blob: Blob, on_transfer: OnTransfer) -> AsyncIterator[bytes]:
    with file.open("rb") as source:
        while chunk := await asyncio.to_thread(source.read, CHUNK):
            on_transfer(Transfer(what=blob.name, done=source.tell(), total=blob.size))
            yield chunk


async def install(shell: "Shell", bundle: Bundle, file: Path, on_transfer: OnTransfer) -> None:
    room = (await shell.as_root(_ROOM, INSTALL_ROOT, bundle.release)).strip()
    if room != "present":
        blocks = re.fullmatch(r"(\d+) (\d+)", room)
        need = bundle.blob.size + bundle.unpacked_size
        if blocks and (free := int(blocks[1]) * int(blocks[2])) < need:
            raise Refused(
                f"the disk of {shell.address} is full: {INSTALL_ROOT} has {format_size(free)} free and needs "
                f"{format_size(need)}; free some space there"
            )
        data = _chunks(file, bundle.blob, on_transfer)
        arguments = (INSTALL_ROOT, bundle.blob.sha256, bundle.release)
        await shell.as_root(_RECEIVE + _UNPACK, *arguments, stdin=data, timeout=_UPLOAD_PATIENCE)
    await shell.as_root(_SWITCH, INSTALL_ROOT, bundle.release)


async def upload_program(shell: "Shell", blob: Blob, file: Path, to: Path, on_transfer: OnTransfer) -> None:
    data = _chunks(file, blob, on_transfer)
    await shell.as_root(_RECEIVE + _KEEP, INSTALL_ROOT, blob.sha256, to, stdin=data, timeout=_UPLOAD_PATIENCE)
