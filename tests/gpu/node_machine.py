"""Reads the machine's GPUs and runs torch on them as a node does, for `node_checks`."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from pwd import getpwnam

from llmgw.agent import engine_user
from llmgw.host.nvidia import Fault, Smi
from llmgw.runner import confine, devices

SECONDS = 180
"""For one run of torch or nvidia-smi. The first import of torch from a cold disk is slow."""


class Failed(Exception):
    """A check did not pass. The text says why."""


def _engine_user():
    """llmgw's own where the machine is a node. No user is made for a test."""
    if os.geteuid():
        return None
    for name in (os.environ.get(engine_user.VARIABLE) or engine_user.DEFAULT, "nobody"):
        with suppress(KeyError):
            return getpwnam(name)
    raise Failed(f"there is no user nobody; name one to run engines as in {engine_user.VARIABLE}")


class Machine:
    def __init__(self, nvidia_smi, folder, patience):
        self.nvidia_smi = nvidia_smi or shutil.which("nvidia-smi")
        self.patience = patience
        self.gpus = []
        """Those that the checks may use. The first check finds them."""
        self._smi, self._folder = Smi(nvidia_smi), folder

    def read(self):
        reading = self._smi.read(SECONDS)
        if isinstance(reading, Fault):
            raise Failed(f"this needs a working NVIDIA GPU, but {reading}")
        return reading

    def card(self, uuid):
        """As it is now."""
        for card in self.read().cards:
            if card.gpu.uuid == uuid:
                return card
        raise Failed(f"nvidia-smi no longer lists {uuid}")

    def _confined(self, home, packages):
        """The start of a command line that makes root's child the engine user."""
        if (user := _engine_user()) is None:
            return []
        engine_user.own_folder(home, user)
        confinement = engine_user.confinement(user, Path(sys.executable), [packages], [home])
        spec = self._folder / "spec.json"
        spec.write_text(json.dumps({"confinement": asdict(confinement)}))
        devices.make_uvm_device()
        return [sys.executable, "-I", "-S", confine.__file__, str(spec)]

    @contextmanager
    def started(self, script, variables, *, confined=False):
        """Yields the script's process and its first line of JSON. It is killed afterwards, as an engine is."""
        if (torch := find_spec("torch")) is None or torch.origin is None:
            raise Failed(f"{sys.executable} has no torch; name another with `make test-gpu-node PYTHON=PATH`")
        packages = Path(torch.origin).parents[1 if torch.submodule_search_locations else 0]
        home = self._folder / "home"
        home.mkdir(exist_ok=True)
        # An engine gets none of its agent's environment, but a container may find its driver only by this variable.
        libraries = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        # The same torch as here, also where only PYTHONPATH or the user's own packages have it.
        where = repr(str(packages))
        script = f"import json, sys\nif {where} not in sys.path: sys.path.insert(0, {where})\n{script}"
        wrapper = self._confined(home, packages) if confined else []
        errors = self._folder / "errors"
        with errors.open("w") as stderr:
            process = subprocess.Popen(
                [*wrapper, sys.executable, "-I", "-u", "-c", script],
                cwd=home,
                env={"PATH": os.defpath, "HOME": str(home)} | libraries | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                process_group=0,
            )
        with process:
            try:
                yield process, _answer(process, errors)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def ask(self, script, variables, *, confined=False):
        with self.started(script, variables, confined=confined) as (_, answer):
            return answer


def _answer(process, errors):
    if not select.select([process.stdout], [], [], SECONDS)[0]:
        raise Failed(f"torch gave no answer in {SECONDS} s")
    line = process.stdout.readline()
    try:
        return json.loads(line)
    except ValueError:
        # An error of CUDA's is followed by lines of general advice.
        said = (errors.read_text(errors="replace") + line).strip().splitlines()
        causes = [each for each in said if "Error: " in each] or said or ["it ended without a word"]
        raise Failed(causes[-1]) from None
