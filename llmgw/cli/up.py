"""`llmgw up`."""

from pathlib import Path
from typing import Annotated

import typer

from llmgw.cli.config import PlainOption, state_home

MOST_NODES = 64


def up(
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help="Where the cluster is kept. Default: ~/.local/state/llmgw/up."
        ),
    ] = None,
    nodes: Annotated[int, typer.Option(min=0, max=MOST_NODES, help="How many agents to run.")] = 1,
    no_model: Annotated[bool, typer.Option("--no-model", help="Leave out the model `chat`.")] = False,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The gateway. [127.0.0.1:8080]")
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The admin API. [127.0.0.1:9090]")
    ] = None,
    agent_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The agent API. [127.0.0.1:7443]")
    ] = None,
    plain: PlainOption = False,
) -> None:
    """Run a whole cluster on this machine. Ctrl-C stops everything and keeps the state."""
    from llmgw.cli.local import run

    flags = {"listen": listen, "admin_listen": admin_listen, "agent_listen": agent_listen}
    given = {key: value for key, value in flags.items() if value is not None}
    run((folder or state_home() / "up").absolute(), nodes, given, with_model=not no_model, plain=plain)
