"""Runs heavy work in a process of its own, so that daemons stay small and the work can be cancelled."""

import errno
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import certifi

from llmgw.artifacts.progress import read_ahead
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.util.errors import BadInput, LlmgwError, NotFound, Refused, Unavailable
from llmgw.util.files import explain
from llmgw.util.linux import checked, die_with_parent, libc

_ERRORS: dict[str, type[LlmgwError]] = {
    kind.__name__: kind for kind in (Refused, BadInput, NotFound, Unavailable, LlmgwError)
}
MFD_CLOEXEC = 1
CA_STORES = ("ssl/certs/*", "ssl/*.pem", "pki/tls/certs/*", "pki/ca-trust/extracted/pem/*")
"""Under /etc."""


def _in_memory() -> BinaryIO:
    # conda-forge's Python, which nodes and some servers run, is built without `os.memfd_create`.
    return os.fdopen(checked(libc.memfd_create(b"llmgw", MFD_CLOEXEC)), "w+b")


def _environment() -> dict[str, str]:
    """On a machine with no CA store, rattler panics and uv fails, even to install with no network."""
    named = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
    if named or any(any(Path("/etc").glob(store)) for store in CA_STORES):
        return dict(os.environ)
    return os.environ | {"SSL_CERT_FILE": certifi.where()}


def run(module: str, request: dict[str, Any], what: str, on_transfer: OnTransfer) -> Any:
    """Returns what the module's `serve` handler returns, or raises the refusal that it raised."""
    latest = Transfer(what=what)

    def beat() -> None:
        on_transfer(latest)

    beat()
    # In memory, because a full disk is one of the faults to be reported.
    with _in_memory() as asked, _in_memory() as errors:
        asked.write(json.dumps(request).encode())
        asked.seek(0)
        # -P: the working directory may be anyone's, and this may run as root.
        command = [sys.executable, "-P", "-m", module, str(os.getpid())]
        # A group of its own, so that Ctrl-C stops the parent, which then ends it, and is not seen as a crash.
        with subprocess.Popen(
            command, stdin=asked, stdout=subprocess.PIPE, stderr=errors, env=_environment(), process_group=0
        ) as process:
            try:
                for line in read_ahead(lambda: process.stdout or (), beat):
                    # A child that is killed may leave half a line.
                    if not line.endswith(b"\n"):
                        continue
                    message = json.loads(line)
                    if "result" in message:
                        return message["result"]
                    if "error" in message:
                        raise _ERRORS[message["kind"]](message["error"])
                    latest = Transfer.model_validate(message)
                    beat()
                process.wait()
            finally:
                process.kill()
        if process.returncode < 0:
            raise Unavailable(
                f"{what} was ended by signal {-process.returncode}; check that this machine has free memory"
            )
        errors.seek(0)
        last = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise Refused(f"{what} failed: {last[:500]}")


def uv_environment() -> dict[str, str]:
    # The system's CA store, which is what knows a proxy that inspects TLS. Older uvs read the second name.
    settings = {"UV_SYSTEM_CERTS": "1", "UV_NATIVE_TLS": "1", "UV_HTTP_TIMEOUT": "120"}
    if (index := os.environ.get("PIP_INDEX_URL")) and "UV_INDEX_URL" not in os.environ:
        settings["UV_DEFAULT_INDEX"] = index
    if extra := os.environ.get("PIP_EXTRA_INDEX_URL"):
        settings["UV_EXTRA_INDEX_URL"] = extra
    return settings | dict(os.environ)


def raise_disk_fault(said: str, place: Path, codes: Iterable[int] = (errno.ENOSPC, errno.EDQUOT)) -> None:
    """uv and rattler report a full disk as they do a dead network, with the cause only in their text."""
    for code in codes:
        if f"(os error {code})" in said:
            raise explain(OSError(code, os.strerror(code)), place)


def uv_message(output: str, place: Path) -> str:
    """Why uv failed, on one line and with no password. Raises if the disk that holds `place` is full."""
    lines = [line for line in output.splitlines() if not line.startswith("warning:")]
    # Also without the markers that uv repeats after each name.
    said = re.sub(r"(?<=//)[^/@\s]*@|\{[^{}]*\}", "", " ".join(" ".join(lines).split()))
    raise_disk_fault(said, place)
    return said if len(said) <= 900 else f"{said[:450]} ... {said[-450:]}"


def program(
    command: list[str], cwd: Path, env: dict[str, str], timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """For a child, which has one thread: runs a program that ends when the child does."""
    # Not a pipe, whose end would never come if the program left a process behind.
    with _in_memory() as output:
        ran = subprocess.run(
            command,
            cwd=cwd,
            env=env,
            stdout=output,
            stderr=output,
            timeout=timeout,
            preexec_fn=die_with_parent,
            check=False,
        )
        output.seek(max(0, output.seek(0, os.SEEK_END) - 2**16))
        return subprocess.CompletedProcess(command, ran.returncode, output.read().decode(errors="replace"))


def serve(handle: Callable[[dict[str, Any], OnTransfer], object]) -> None:
    """The child's side of `run`."""
    # An orphan would go on writing after its parent's lock had passed to another process.
    die_with_parent()
    if os.getppid() != int(sys.argv[1]):
        sys.exit(1)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What a library prints must not be read as an answer.

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers, flush=True)

    try:
        send({"result": handle(json.load(sys.stdin), lambda transfer: send(transfer.model_dump()))})
    except (LlmgwError, OSError) as raised:
        error = explain(raised)
        kind = next(each.__name__ for each in type(error).__mro__ if each.__name__ in _ERRORS)
        send({"error": str(error), "kind": kind})
