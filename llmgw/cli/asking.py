"""Asking before something that cannot be undone."""

import sys

import typer

from llmgw.util.errors import Refused


def confirm(question: str, otherwise: str = "nothing was changed") -> None:
    """For commands that have `--yes`."""
    # No answer is read from a pipe: it may never close, or hold the rest of the script that runs this.
    if not (sys.stdin and sys.stdin.isatty()):
        raise Refused(
            "not confirmed, since there is no terminal to ask on; run it again with --yes to confirm"
        )
    if not typer.confirm(question, err=True):
        raise Refused(f"not confirmed; {otherwise}")
