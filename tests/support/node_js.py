"""Node.js, and the packages that a package-lock.json pins, in the tests' cache."""

import os
import shutil
import subprocess
from functools import cache

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache, key_of
from llmgw.util.files import locked
from tests.support.places import cache_folder

NODE = "nodejs 24.*"
_INSTALL = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]


def environment():
    programs = conda.tool(Cache(cache_folder()), [NODE], lambda _: None) / "bin"
    return os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}


def run(command, folder, text=""):
    done = subprocess.run(command, cwd=folder, env=environment(), input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@cache
def packages(project):
    """The folder that holds node_modules. A program that is given as text finds them in its working folder."""
    home = cache_folder() / "npm" / key_of((project / "package-lock.json").read_text())
    home.parent.mkdir(exist_ok=True)
    with locked(home.with_suffix(".lock")):
        if not home.exists():
            partial = home.with_suffix(".partial")
            partial.mkdir(exist_ok=True)
            for name in ("package.json", "package-lock.json"):
                shutil.copy(project / name, partial)
            run(_INSTALL, partial)
            partial.rename(home)
    return home
