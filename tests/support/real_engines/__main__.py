"""Starts a real engine by hand, on loopback: `python -m tests.support.real_engines ENGINE SOURCE [FLAGS]`.

With no source, it installs the engine and prints the program to give a node.
"""

import argparse
import os
from pathlib import Path

from tests.support.real_engines import checkpoints, cpu

parser = argparse.ArgumentParser(prog="python -m tests.support.real_engines", description=__doc__)
parser.add_argument("engine", choices=["vllm", "sglang"])
parser.add_argument("source", nargs="?", help="a checkpoint's folder, or a source such as hf:ORG/NAME")
parser.add_argument("flags", nargs=argparse.REMAINDER, help="the engine's own, such as --port 8000")
options = parser.parse_args()

program = str(cpu.program(options.engine))
if options.source is None:
    print(program)
else:
    folder = options.source if Path(options.source).is_dir() else checkpoints.download(options.source)
    start = ["serve"] if options.engine == "vllm" else ["-m", "sglang.launch_server", "--model-path"]
    command = [program, *start, str(folder), "--host", "127.0.0.1", *options.flags]
    os.execve(program, command, cpu.environment(options.engine))
