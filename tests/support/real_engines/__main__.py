"""Starts a real engine by hand, on loopback. With no source, it installs the engine and prints its program."""

import argparse
import os
from pathlib import Path

from tests.support.real_engines import checkpoints, cpu, install


def serve(engine, source, flags):
    folder = source if Path(source).is_dir() else checkpoints.download(source)
    start = ["serve"] if engine == "vllm" else ["-m", "sglang.launch_server", "--model-path"]
    command = [cpu.program(engine), *start, folder, "--host", "127.0.0.1", *flags]
    os.execve(command[0], command, cpu.environment(engine))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.real_engines", description=__doc__)
    parser.add_argument("--download", action="store_true", help="only fetch the engine's packages")
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("source", nargs="?", help="a checkpoint's folder, or a source such as hf:ORG/NAME")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the engine's own, such as --port 8000")
    options = parser.parse_args()
    if options.download:
        install.download(options.engine)
    elif options.source:
        serve(options.engine, options.source, options.flags)
    else:
        print(cpu.program(options.engine))


if __name__ == "__main__":
    main()
