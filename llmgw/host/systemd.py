"""Writing and starting systemd units."""

import re
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from llmgw.util.errors import BadInput, Refused
from llmgw.util.files import write_atomic

UNITS = Path("/etc/systemd/system")


def booted() -> bool:
    return Path("/run/systemd/system").is_dir()


def literal(text: str | Path) -> str:
    """For a setting that takes the rest of its line as it is, but for `%` specifiers."""
    text = str(text)
    if not text.isprintable() or text.endswith("\\") or text != text.strip():
        raise BadInput(f"{text!r} cannot be written in a systemd unit; use a plainer name")
    return text.replace("%", "%%")


def quoted(text: str | Path) -> str:
    """One item of a setting that takes a list."""
    return literal('"' + str(text).replace("\\", "\\\\").replace('"', '\\"') + '"')


def pattern(path: Path) -> str:
    """For a setting that takes wildcards, such as `EnvironmentFile`."""
    return literal(re.sub(r"[\\*?\[]", r"\\\g<0>", str(path)))


def assignment(name: str, value: str) -> str:
    """A line of an environment file."""
    if not value.isprintable():
        # Not the value, which may be a secret.
        raise BadInput(f"{name} holds a line break or another control character; correct it, or unset it")
    return name + '="' + re.sub(r'[\\"$`]', r"\\\g<0>", value) + '"'


def command_line(arguments: Iterable[str | Path]) -> str:
    program, *rest = arguments
    if re.search(r"""["'\\]""", str(program)):
        raise BadInput(f"systemd runs no program with a quote or a backslash in its path; move {program}")
    # systemd expands variables in the arguments, and not in the program's path.
    return " ".join([quoted(program), *(quoted(argument).replace("$", "$$") for argument in rest)])


def service(
    description: str, command: Iterable[str | Path], settings: Mapping[str, str], needs: Iterable[Path] = ()
) -> str:
    """A daemon that starts at boot, and again whenever it stops.

    `settings` must be escaped already. It starts only once the disks that hold `needs` are mounted.
    """
    lines = {"ExecStart": command_line(command), "Restart": "always", "RestartSec": "2", **settings}
    return (
        "# llmgw rewrites this file. Keep your own changes in a drop-in: systemctl edit\n"
        f"[Unit]\nDescription={literal(description)}\nWants=network-online.target\nAfter=network-online.target\n"
        + "".join(f"RequiresMountsFor={quoted(path)}\n" for path in needs)
        + "StartLimitIntervalSec=0\n\n[Service]\n"
        + "".join(f"{key}={value}\n" for key, value in lines.items())
        + "\n[Install]\nWantedBy=multi-user.target\n"
    )


def systemctl(*arguments: str) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Refused(f"`systemctl {' '.join(arguments)}` failed: {done.stderr.strip()[-500:]}")
    return done.stdout


def properties(name: str, *keys: str) -> dict[str, str]:
    lines = systemctl("show", f"--property={','.join(keys)}", name).splitlines()
    return {key: value for key, _, value in (line.partition("=") for line in lines)}


def main_pid(name: str) -> int:
    """Zero for a unit that does not run."""
    return int(properties(name, "MainPID").get("MainPID") or 0)


def journal_tail(name: str, lines: int = 6) -> str:
    command = ["journalctl", "--unit", name, "--lines", str(lines), "--output", "cat", "--no-pager"]
    return subprocess.run(command, capture_output=True, errors="replace", check=False).stdout.strip()


def install(name: str, unit: str) -> None:
    """Writes the unit and enables it. Starting it is the caller's."""
    write_atomic(UNITS / name, unit, 0o644)
    systemctl("daemon-reload")
    systemctl("enable", name)
