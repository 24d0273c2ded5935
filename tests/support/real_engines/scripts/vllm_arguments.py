"""Runs in vLLM's Python: takes each command line as far as `vllm serve` does before it starts a process."""

import contextlib
import io
from pathlib import Path

from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.launcher import validate_api_server_args
from vllm.reasoning import ReasoningParserManager
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser


def check(parser, command):
    arguments = parser.parse_args(command[1:])
    arguments.model = arguments.model_tag
    ServeSubcommand().validate(arguments)
    validate_api_server_args(arguments)
    if arguments.reasoning_parser:
        # vLLM itself looks this one up only once the weights have loaded.
        ReasoningParserManager.get_reasoning_parser(arguments.reasoning_parser)
    if Path(arguments.model, "config.json").exists():
        engine = AsyncEngineArgs.from_cli_args(arguments)
        engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=arguments.headless)


def answer(commands):
    parser = FlexibleArgumentParser(prog="vllm")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    refusals = []
    for command in commands:
        with contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                check(parser, command)
            except SystemExit:
                refusals.append(said.getvalue().splitlines()[-1])
            except Exception as error:  # noqa: BLE001 - whatever it raises, the engine would not start
                refusals.append(f"{type(error).__name__}: {error}")
            else:
                refusals.append(None)
    return refusals
