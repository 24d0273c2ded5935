"""Asks a real engine whether it takes a command line, without starting it."""

from pathlib import Path

from tests.support.real_engines.cpu import run_script

SCRIPTS = Path(__file__).with_name("scripts")


def refusals(engine, commands, env=None):
    """For each command, as `Launch.command` has it: None, or why the engine refuses it.

    The engine's parser reads it, and the names of tool and reasoning parsers must be registered ones. Where the
    model's folder exists, the engine also builds its configuration, which checks the flags against each other and
    against the model.
    """
    return run_script(engine, SCRIPTS / f"{engine}_arguments.py", commands, env)
