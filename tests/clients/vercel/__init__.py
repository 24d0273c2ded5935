"""Runs the Vercel AI SDK. Node.js and the packages that package-lock.json pins go into the tests' cache."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache, key_of
from llmgw.util.files import locked
from tests.support.places import cache_folder

HERE = Path(__file__).parent
NODE = "nodejs 24.*"
_INSTALL = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]


def _run(command, folder, text=""):
    programs = conda.tool(Cache(cache_folder()), [NODE], lambda _: None) / "bin"
    env = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=env, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def _packages():
    """The folder that holds node_modules."""
    home = cache_folder() / "npm" / key_of((HERE / "package-lock.json").read_text())
    home.parent.mkdir(exist_ok=True)
    with locked(home.with_suffix(".lock")):
        if not home.exists():
            partial = home.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            for name in ("package.json", "package-lock.json"):
                shutil.copy(HERE / name, partial)
            _run(_INSTALL, partial)
            partial.rename(home)
    return home


def run(scenario, **settings):
    """Runs a scenario of app.js, and returns its report."""
    # Given as text, the program finds its packages in the working folder.
    command = ["node", "--input-type=module", "-", scenario, json.dumps(settings)]
    return json.loads(_run(command, _packages(), (HERE / "app.js").read_text()))
