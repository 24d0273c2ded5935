"""Asking for a password."""

import sys

from llmgw.util.errors import BadInput


def ask_secret(prompt: str, *, twice: bool = False) -> str:
    """Never from an argument, which `ps` and the shell's history would show."""
    try:
        if sys.stdin.isatty():
            from getpass import getpass

            secret = getpass(f"{prompt}: ")
            if twice and getpass("Again: ") != secret:
                raise BadInput("the two passwords differ; nothing was changed")
        else:
            secret = sys.stdin.buffer.readline(4096).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeError:
        raise BadInput("the password is not UTF-8 text; nothing was changed") from None
    except EOFError:
        secret = ""
    if not secret:
        raise BadInput(f"{prompt}: none was given; type it at a terminal, or pipe it in as one line")
    return secret
