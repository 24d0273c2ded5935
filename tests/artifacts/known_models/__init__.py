"""Asks the real engines which models they know, for the architectures.toml in each engine's folder."""

import subprocess
import sys
from pathlib import Path

from llmgw.artifacts import conda
from llmgw.artifacts.cache import Cache
from llmgw.engines.llamacpp.builds import DEFAULT_VERSION
from tests.support.places import cache_folder
from tests.support.real_engines.cpu import run_script

NEWEST_FOR_CUDA = "7880"
LLAMACPP_BUILDS = (NEWEST_FOR_CUDA, DEFAULT_VERSION)


def of_python_engine(engine, folders=()):
    """Also tries to read each folder's settings and tokenizer without trusting its code."""
    question = {"engine": engine, "folders": [str(folder) for folder in folders]}
    return run_script(engine, Path(__file__).with_name("in_python_engine.py"), question)


def of_llamacpp(build):
    prefix = conda.tool(Cache(cache_folder()), [f"llama.cpp {build} cpu*"], lambda _: None)
    # In a process of its own, since the libraries of two builds have the same names.
    command = [sys.executable, Path(__file__).with_name("in_llamacpp.py"), prefix / "lib/libllama.so"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
