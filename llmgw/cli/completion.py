"""Completing the names of nodes, models and the like in a shell, by asking the server."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import typer
from typer.models import ParameterInfo

from llmgw.cli.client import connect
from llmgw.util.errors import LlmgwError

_LISTS = {
    "NODE": ("/nodes", "id"),
    "MODEL": ("/models", "name"),
    "DOMAIN": ("/facility", "domain"),
    "OPERATION": ("/operations", "id"),
    "LOGIN": ("/accounts", "login"),
    "GROUP": ("/groups", "name"),
}
"""By a parameter's metavar: the route that lists its values, and the field."""
_PLAIN_WORD = re.compile(r"\w[\w./:@+-]*", re.ASCII)
"""A shell puts what it is offered on the command line unquoted, and others have chosen these names."""


def attach(annotation: Any) -> None:
    for info in get_args(annotation):
        named = re.search(r"[A-Z]+", info.metavar or "") if isinstance(info, ParameterInfo) else None
        if named and named[0] in _LISTS:
            info.autocompletion = _completer(*_LISTS[named[0]])


def _completer(route: str, field: str) -> Any:
    def complete(context: typer.Context, incomplete: str) -> list[str]:
        config, token_file = (_given(context, name) for name in ("config", "token_file"))
        with suppress(LlmgwError):
            client = connect(
                Path(config) if config else None,
                _given(context, "admin"),
                Path(token_file) if token_file else None,
            )
            return [each[field] for each in client.get(route) if _PLAIN_WORD.fullmatch(each[field])]
        return []

    return complete


def _given(context: Any, name: str) -> Any:
    """An option may stand before the subcommand as well as after it."""
    return context and (context.params.get(name) or _given(context.parent, name))
