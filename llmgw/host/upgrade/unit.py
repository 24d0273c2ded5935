"""The agent's systemd unit, which belongs to a release, and is tried and rolled back with it.

`python -m llmgw.host.upgrade.unit SETUP` prints it. The release before this one runs that, so it keeps its form.
"""

import subprocess
import sys
from pathlib import Path

from llmgw.config import yamlfile
from llmgw.host import systemd
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.onboarding import AGENT_CONFIG, AGENT_UNIT, INSTALL_ROOT
from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import sync_folder, write_atomic

MODULE = "llmgw.host.upgrade.unit"
TIMEOUT = 120.0


def text(setup: str) -> str:
    return systemd.service(
        "llmgw agent",
        [INSTALL_ROOT / "current/bin/llmgw", "agent", "run", "--config", AGENT_CONFIG],
        {
            "Environment": systemd.quoted(f"LLMGW_SETUP={setup}"),
            # Runners outlive the agent, and an engine that runs out of memory must not take it along.
            "KillMode": "process",
            "OOMPolicy": "continue",
            "LimitNOFILE": "1048576",
            "LimitMEMLOCK": "infinity",
        },
    )


def of_release(folder: Path, setup: str) -> str:
    command = [str(folder / "bin/python"), "-I", "-m", MODULE, setup]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", check=False, timeout=TIMEOUT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(f"{folder.name} does not run here: {error}") from None
    if done.returncode or not done.stdout:
        raise Refused(f"{folder.name} does not run here: {done.stderr.strip()[-500:]}")
    return done.stdout


def _spare(which: str) -> Path:
    """systemd passes over a hidden file."""
    return systemd.UNITS / f".{AGENT_UNIT}.{which}"


def prepare(new: str) -> None:
    """Made ahead, switching either way needs only a rename, which works on a full disk."""
    forget()
    if (old := (systemd.UNITS / AGENT_UNIT).read_text()) != new:
        write_atomic(_spare("old"), old, 0o644)
        write_atomic(_spare("new"), new, 0o644)


def switch(which: str) -> None:
    """To the `new` one or the `old`. Safe to repeat."""
    if (spare := _spare(which)).exists():
        spare.replace(systemd.UNITS / AGENT_UNIT)
        sync_folder(systemd.UNITS)
        systemd.systemctl("daemon-reload")


def forget() -> None:
    for which in ("new", "old"):
        _spare(which).unlink(missing_ok=True)


def _check_settings() -> None:
    """Stops the upgrade while the earlier release still runs, if this one would refuse the node's file."""
    try:
        yamlfile.parse(
            AGENT_CONFIG.read_bytes(), AgentConfig, name=str(AGENT_CONFIG), folder=AGENT_CONFIG.parent
        )
    except (BadInput, OSError) as error:
        sys.exit(str(error).partition("\n")[0])


if __name__ == "__main__":
    _check_settings()
    sys.stdout.write(text(sys.argv[1]))
