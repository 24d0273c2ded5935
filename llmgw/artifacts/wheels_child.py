"""The process in which uv resolves and installs."""

import json
import os
import re
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from llmgw.artifacts import child, wheels
from llmgw.artifacts.cache import Cache
from llmgw.proto.files import Blob, OnTransfer, Transfer
from llmgw.util.errors import NotFound, Refused, Unavailable
from llmgw.util.files import write_atomic
from llmgw.util.linux import sync_file_system

BATCH = 128 * 2**20
"""Of wheels, in one run of uv. A crash costs at most one batch, or one wheel that is larger."""
RESOLVE_SECONDS = 3600


def _project(request: dict[str, Any]) -> str:
    """Only a project can tie some packages to an index and keep all others away from it."""
    lines = ["[project]", 'name = "engine"', 'version = "0"']
    lines += [f"dependencies = {json.dumps(request['requirements'])}"]
    if tied := request["tied"]:
        lines += ["[[tool.uv.index]]", 'name = "tied"', f"url = {json.dumps(request['tied_to'])}"]
        lines += ["explicit = true", "[tool.uv.sources]", *(f'{name} = {{index = "tied"}}' for name in tied)]
    return "\n".join(lines)


def _resolve(request: dict[str, Any]) -> object:
    cache, env = Cache(Path(request["cache"])), child.uv_environment()
    if request["index"]:
        env = {name: value for name, value in env.items() if not re.match(r"UV_(EXTRA_)?INDEX(_URL)?$", name)}
        env["UV_DEFAULT_INDEX"] = request["index"]
    with tempfile.TemporaryDirectory() as work:
        Path(work, "pyproject.toml").write_text(_project(request))
        command = [find_uv_bin(), "pip", "compile", "pyproject.toml", "--quiet", "--color=never"]
        command += ["--output-file=pylock.toml", "--cache-dir", str(cache.folder("uv"))]
        command += ["--only-binary=:all:"]
        command += ["--python", sys.executable, "--no-python-downloads", "--python-version=3.12"]
        command += [f"--python-platform={request['platform']}"]
        if request["prereleases"]:
            command.append("--prerelease=allow")
        ran = child.program(command, Path(work), env, RESOLVE_SECONDS)
        if ran.returncode == 0:
            packages = tomllib.loads(Path(work, "pylock.toml").read_text()).get("packages", [])
            return json.loads(json.dumps(packages, default=str))
    said = child.uv_message(ran.stdout, cache.root)
    # uv reads an index that turns it away as one that is empty, and says so only in a hint.
    if "No solution found" in said and not re.search(r"\b40[13] (Unauthorized|Forbidden)", ran.stdout):
        raise NotFound(said)
    raise Unavailable(
        f"cannot ask the package index: {said}; check the network, HTTPS_PROXY and `package_index` in the "
        "server's configuration, or copy in a cache that `llmgw prefetch` filled"
    )


def _batches(todo: list[Blob]) -> Iterator[list[Blob]]:
    batch: list[Blob] = []
    for wheel in todo:
        batch.append(wheel)
        if sum(each.size for each in batch) >= BATCH or wheel is todo[-1]:
            yield batch
            batch = []


def _note(prefix: Path, entries: list[str]) -> None:
    # Otherwise a power cut could leave the journal ahead of the files.
    sync_file_system(prefix)
    write_atomic(prefix / wheels.JOURNAL, "\n".join([*wheels.journal(prefix), *entries]), 0o644)


def _install(request: dict[str, Any], tell: OnTransfer) -> None:
    cache, prefix = Cache(Path(request["cache"])), Path(request["prefix"])
    every, done = [Blob(**each) for each in request["wheels"]], wheels.journal(prefix)
    todo = [wheel for wheel in every if wheel.sha256 not in done]
    total, left = sum(wheel.size for wheel in every), sum(wheel.size for wheel in todo)
    python, work = str(prefix / "bin" / "python"), prefix / ".unpacking"
    # uv needs libgcc_s, which a bare system lacks and the prefix has.
    env = {"PATH": os.defpath, "HOME": str(work), "LD_LIBRARY_PATH": str(prefix / "lib")}
    command = [find_uv_bin(), "pip", "install", "--quiet", "--color=never", "--no-config", "--python", python]
    command += ["--offline", "--no-index", "--find-links=.", "--no-deps"]
    command += ["--require-hashes", "-r", "wheels.txt"]
    # A package that a crash cut short may look whole, so what the journal lacks is installed again.
    command += ["--reinstall", "--cache-dir=cache", "--link-mode=hardlink"]
    for batch in _batches(todo):
        tell(Transfer(what=request["what"], done=total - left, total=total))
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        lines = []
        for wheel in batch:
            (work / wheel.name).symlink_to(cache.path(wheel.sha256))
            name, version, *_ = wheel.name.split("-")
            lines.append(f"{name}=={version} --hash=sha256:{wheel.sha256}")
            # Nor can uv remove such a package, if its record is what was cut.
            for record in prefix.glob("lib/python3.12/site-packages/*.dist-info"):
                if record.name.lower() == f"{name}-{version}.dist-info".lower():
                    shutil.rmtree(record)
        (work / "wheels.txt").write_text("\n".join(lines))
        if (ran := child.program(command, work, env)).returncode < 0:
            raise Unavailable(f"uv was ended by signal {-ran.returncode}; check that there is free memory")
        if ran.returncode:
            raise Refused(f"cannot install into {prefix}: {child.uv_message(ran.stdout, prefix)}")
        _note(prefix, [wheel.sha256 for wheel in batch])
        left -= sum(wheel.size for wheel in batch)
    shutil.rmtree(work, ignore_errors=True)
    # Engines cannot write here, so each start would compile all that it imports. Files that do not compile,
    # such as templates, are left to fail if they are ever imported.
    tell(Transfer(what="compiling Python's bytecode"))
    child.program(
        [python, "-I", "-m", "compileall", "-qq", "-j4", "lib/python3.12/site-packages"], prefix, {}
    )
    _note(prefix, [wheels.DONE])


def _handle(request: dict[str, Any], tell: OnTransfer) -> object:
    if request["do"] == "resolve":
        return _resolve(request)
    _install(request, tell)
    return None


if __name__ == "__main__":
    child.serve(_handle)
