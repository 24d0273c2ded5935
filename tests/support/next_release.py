"""A copy of this llmgw, changed as a later release would be: another version, and more in its messages.

Its agent is broken on a machine that has the file `FAULT`. So one bundle serves as both a good and a bad release.
"""

import shutil

import llmgw
from llmgw import __version__

VERSION = "99.0.0"
FAULT = "/etc/next-release-fault"
FILES = 4321
"""The `LimitNOFILE` of its agent's unit."""

_CHANGES = {
    "__init__.py": (__version__, VERSION),
    "proto/models.py": ("    nodes: int = Field(1,", "    later: int = 7\n    nodes: int = Field(1,"),
    "proto/calls.py": ("    rank: int = 0\n", "    rank: int = 0\n    later: int = 7\n"),
    "proto/agent_api.py": ("    away: bool\n", "    later: int = 7\n    away: bool\n"),
    "proto/reports.py": ("    address: Host\n", "    later: int = 7\n    address: Host\n"),
    "host/upgrade/unit.py": ('"1048576"', f'"{FILES}"'),
    "worker/node.py": (
        "import asyncio\n",
        f"""import os, time
if os.path.exists({FAULT!r}):
    if "crash" in open({FAULT!r}).read():
        import a_module_that_was_left_out
    time.sleep(3600)
import asyncio
""",
    ),
}


def write(folder):
    """Gives the environment in which `python -m llmgw` is that release."""
    copy = shutil.copytree(llmgw.__path__[0], folder / "llmgw", ignore=shutil.ignore_patterns("__pycache__"))
    for name, (old, new) in _CHANGES.items():
        text = (copy / name).read_text()
        assert old in text, f"{name} no longer has {old!r}"
        (copy / name).write_text(text.replace(old, new, 1))
    return {"PYTHONPATH": str(folder)}
