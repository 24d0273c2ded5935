"""Signing a browser in."""

import time
from typing import Annotated

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption
from llmgw.cli.output import say, show, show_json
from llmgw.util.readable import format_duration


def dashboard(
    account: Annotated[
        str | None,
        typer.Option(
            "--account",
            metavar="LOGIN",
            help="Sign in this account instead, for an admin who invites someone.",
        ),
    ] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Print a link that signs a browser in, once, under your name and role."""
    client = connect(config, admin, token_file)
    link = client.post("/sign-in-links", {"account": account} if account else {})
    url = client.base_url + link["path"]
    if as_json:
        show_json({"url": url, **link})
        return
    show(url)
    say(f"The link works once, within {format_duration(max(0, round(link['expires_at'] - time.time())))}.")
