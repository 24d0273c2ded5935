"""Runs in vLLM's or SGLang's Python: lists the flags of its argument parser."""

import argparse
from importlib.metadata import version

COUNTS = {None: (1, 1), "?": (0, 1), "+": (1, None), "*": (0, None)}


def parser_of(engine):
    if engine == "sglang":
        from sglang.srt.server_args import ServerArgs

        ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
        return parser
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def describe(action):
    least, most = COUNTS.get(action.nargs, (action.nargs, action.nargs))
    flag = {"least": least, "most": most}
    if action.type in (int, float):
        flag["number"] = action.type.__name__
    if "valid JSON string" in (action.help or ""):
        flag["is_json"] = True
    # Another type may take more spellings than its choices show.
    if (
        action.choices
        and action.type in (None, str)
        and all(isinstance(each, str) for each in action.choices)
    ):
        flag["choices"] = sorted(set(action.choices))
    return flag


def answer(engine):
    actions = [action for action in parser_of(engine)._actions if action.dest != "help"]
    flags = {name: describe(action) for action in actions for name in action.option_strings}
    return {"version": version(engine), "flags": flags}
