"""Writes each engine's flags.json from the engine itself: `python -m tests.support.real_engines.flags [ENGINE...]`."""

import json
import re
import subprocess
import sys

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.engines.flags import Flag
from llmgw.engines.llamacpp import builds as llamacpp
from llmgw.proto.names import ENGINES
from tests.support.places import CHECKOUT, cache_folder
from tests.support.real_engines.arguments import SCRIPTS
from tests.support.real_engines.cpu import run_script


def file_of(engine):
    return CHECKOUT / "llmgw" / "engines" / engine / "flags.json"


def _of_llamacpp():
    """From its help, where a line has a flag's names, then its values, then from column 40 on what it does."""
    package = llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu")
    program = conda.tool(Cache(cache_folder()), [package.spec], lambda _: None) / llamacpp.PROGRAM
    flags = {}
    for line in subprocess.check_output([program, "--help"], text=True, env={}).splitlines():
        if names := re.match(r"(--?\w[\w.-]*, +)*--?\w[\w.-]*", line):
            values = (
                "" if line[names.end() :].startswith("  ") else line[names.end() :].split("  ")[0].strip()
            )
            # Only the few that take two values name them in two capital words.
            count = 2 if re.fullmatch(r"[A-Z]+ [A-Z]+", values) else int(bool(values))
            flags |= {name: {"least": count, "most": count} for name in re.split(", +", names[0])}
    for name in ("-h", "--help", "--usage", "--version", "--license"):
        flags.pop(name, None)
    return {"version": llamacpp.DEFAULT_VERSION, "flags": flags}


def table_of(engine):
    """As the file has it: a line for each flag, without what is a default."""
    found = _of_llamacpp() if engine == "llamacpp" else run_script(engine, SCRIPTS / "flags.py", engine)
    lines = [
        f"{json.dumps(name)}: {json.dumps(Flag(**flag).model_dump(exclude_defaults=True))}"
        for name, flag in sorted(found["flags"].items())
    ]
    return f'{{"version": {json.dumps(found["version"])}, "flags": {{\n' + ",\n".join(lines) + "\n}}\n"


if __name__ == "__main__":
    for engine in sys.argv[1:] or ENGINES:
        file_of(engine).write_text(table_of(engine))
