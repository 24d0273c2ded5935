"""Writes each engine's architectures.toml. Run it after changing an engine's default version."""

import json
import textwrap
from importlib.resources import files

from llmgw.engines.known_models import TABLE
from tests.artifacts.known_models import LLAMACPP_BUILDS, of_llamacpp, of_python_engine


def write(engine, names, **versions):
    lines = ["# Written by `python -m tests.artifacts.known_models`, from the real engine."]
    lines += [f"{key} = {json.dumps(version)}" for key, version in versions.items()]
    lines += ["", "[names]"]
    for key, values in names.items():
        listed = " ".join(f"{json.dumps(value)}," for value in sorted(values))
        wrapped = textwrap.wrap(listed, 116, break_on_hyphens=False, break_long_words=False)
        lines += [f"{key} = [", *(f"    {line}" for line in wrapped), "]"]
    files(f"llmgw.engines.{engine}").joinpath(TABLE).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    for engine in ("vllm", "sglang"):
        found = of_python_engine(engine)
        write(engine, found["names"], version=found["version"], transformers=found["transformers"])
    write("llamacpp", {build: of_llamacpp(build) for build in LLAMACPP_BUILDS})
