"""Engines that the operator installed."""

import os
import re
from pathlib import Path

from llmgw.engines.registry import ENGINES
from llmgw.host.probe import NoAnswer, Probe, TooSlow
from llmgw.proto.reports import InstalledEngine

UNKNOWN = InstalledEngine(version="unknown", supplied=True)
FLAGS = {"llamacpp": "--llamacpp-bin", "vllm": "--vllm-bin", "sglang": "--sglang-python"}
_VERSION = re.compile(r"^(?:version: )?(b?[0-9][0-9A-Za-z.+-]{0,60})(?: \(\w+\))?$", re.MULTILINE)


def try_out(engine: str, program: Path, probe: Probe, timeout: float) -> InstalledEngine:
    # As bare as an engine's, so that a program that needs the caller's LD_LIBRARY_PATH fails here already.
    env = {"PATH": os.defpath}
    try:
        answer = probe.run([program, *ENGINES[engine].builds.ASK_VERSION], timeout, env)
    except TooSlow:
        # It did start. vLLM imports all of torch before it names its version.
        return UNKNOWN
    except NoAnswer as error:
        problem = str(error)
    else:
        if not answer.status:
            found = _VERSION.search(f"{answer.out}\n{answer.err}")
            return InstalledEngine(version=found[1], supplied=True) if found else UNKNOWN
        problem = answer.complaint
    return UNKNOWN.model_copy(update={"problem": f"{str(program)[:1000]} {problem}"})
