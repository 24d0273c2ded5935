"""Runs an installed engine on the CPU. A virtual environment holds the shims, so the install stays as it came."""

import json
import os
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from llmgw.util.files import write_atomic
from tests.support.real_engines import install

SHIMS = Path(__file__).with_name("shims")
LAUNCHER = """#!/bin/sh
exec "${0%/*}/python" -c 'import on_cpu; on_cpu.main()' "$@"
"""

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "offline:",
    "VLLM_NO_USAGE_STATS": "1",
    # Without these, an engine finds its own address by way of a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""For an engine that runs outside llmgw. Under a runner it gets only what llmgw gives it."""


@cache
def python(engine):
    """The engine's Python, with the shims."""
    prefix = install.prefix(engine)
    venv = install.folder(engine) / "on-cpu" / prefix.name
    packages = venv / "lib/python3.12/site-packages"
    files = {packages / shim.name: shim.read_text() for shim in (SHIMS / engine).glob("*.py")}
    files[packages / "on_cpu.pth"] = "import on_cpu\n"
    files[venv / "pyvenv.cfg"] = f"home = {prefix}/bin\ninclude-system-site-packages = true\n"
    files[venv / "bin/on-cpu"] = LAUNCHER
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            write_atomic(path, text, 0o755)
    with suppress(FileExistsError):
        (venv / "bin/python").symlink_to(prefix / "bin/python")
    return venv / "bin/python"


def program(engine):
    """What a node is given as `vllm_bin` or `sglang_python`. It adds the flags that the CPU needs."""
    return python(engine).with_name("on-cpu")


def environment(engine):
    home = install.folder(engine) / "home"
    home.mkdir(exist_ok=True)
    return OFFLINE | {"PATH": os.defpath, "HOME": str(home), "LANG": "C.UTF-8"}


def run_script(engine, script, question=None, env=None):
    """Runs a file in the engine's Python, and returns what its `answer(question)` does. Both travel as JSON.

    Importing an engine takes many seconds, so ask everything in one call.
    """
    caller = (
        "import json, runpy, sys\n"
        "answer = runpy.run_path(sys.argv[1])['answer'](json.load(sys.stdin))\n"
        "with open('answer.json', 'w') as file: json.dump(answer, file)\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        ran = subprocess.run(
            [python(engine), "-c", caller, Path(script).absolute()],
            input=json.dumps(question),
            cwd=folder,
            env=environment(engine) | (env or {}),
            capture_output=True,
            text=True,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return json.loads(Path(folder, "answer.json").read_text())
