"""Shows that an install works on this machine before it is put to use."""

import subprocess
from pathlib import Path

from llmgw.artifacts import child
from llmgw.proto.files import OnTransfer
from llmgw.util.errors import Refused

SECONDS = 600.0
"""A first import of torch from a slow disk takes minutes, and so can a driver that compiles kernels."""


def starts(program: Path) -> None:
    try:
        ran = subprocess.run([program, "--version"], capture_output=True, timeout=120, env={}, check=False)
    except subprocess.TimeoutExpired:
        raise Refused(f"{program} --version gave no answer in 2 minutes") from None
    if ran.returncode:
        words = ran.stderr.decode(errors="replace").strip()[-1000:]
        raise Refused(f"{program} does not run on this machine (exit code {ran.returncode}): {words}")


def computes(
    engine: str, prefix: Path, uuid: str | None, what: str, on_transfer: OnTransfer, seconds: float = SECONDS
) -> None:
    """Has the engine compute on that GPU, and on no other. With None, llama.cpp computes on the CPU."""
    request = {"engine": engine, "prefix": str(prefix), "uuid": uuid, "seconds": seconds, "what": what}
    child.run("llmgw.artifacts.proof_child", request, what, on_transfer)
