"""Racks, feeds and other domains."""

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import (
    AdminOption,
    ConfigOption,
    JsonOption,
    TokenFileOption,
    pass_down,
)
from llmgw.cli.ctl.declared import group
from llmgw.cli.output import show_json
from llmgw.cli.placement_text import show_draws

app = typer.Typer(cls=group("facility"))


@app.callback(invoke_without_command=True)
def facility(
    context: typer.Context,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the domains with their power and holds; or hold one, release it or set its power budget."""
    if context.invoked_subcommand:
        pass_down(context, config, admin, token_file)
        assert context.default_map is not None
        context.default_map[context.invoked_subcommand]["as_json"] = as_json
    else:
        (show_json if as_json else show_draws)(connect(config, admin, token_file).get("/facility"))
