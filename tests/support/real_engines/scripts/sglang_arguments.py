"""Runs in SGLang's Python: takes each command line as far as its server does before it starts a process."""

import contextlib
import io
from pathlib import Path

from sglang.srt.server_args import prepare_server_args


def check(command):
    arguments = prepare_server_args(["--device", "cpu", *command[command.index("--model-path") :]])
    if Path(arguments.model_path, "config.json").exists():
        arguments.resolve_once()
        arguments.check_server_args()


def answer(commands):
    refusals = []
    for command in commands:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                check(command)
            except SystemExit:
                refusals.append(said.getvalue().splitlines()[-1])
            except Exception as error:  # noqa: BLE001 - whatever it raises, the engine would not start
                refusals.append(f"{type(error).__name__}: {error}")
            else:
                refusals.append(None)
    return refusals
