"""Signing a browser in."""

from typing import Annotated

import typer

from llmgw.cli.output import say, show, show_json
from llmgw.cli.session import Session, command


@command()
def dashboard(
    session: Session,
    account: Annotated[
        str | None,
        typer.Option(
            "--account",
            metavar="LOGIN",
            help="Sign in this account instead, for an admin who invites someone.",
        ),
    ] = None,
) -> None:
    """Print a link that signs a browser in, once, under your name and role."""
    from llmgw.proto.actions.access import CREATE_SIGN_IN_LINK

    answer = session.send(CREATE_SIGN_IN_LINK, CREATE_SIGN_IN_LINK.parse({"account": account or None}))
    url = session.client.base_url + answer.result.path
    if session.as_json:
        show_json({"url": url, **answer.result.model_dump()})
    else:
        show(url)
        say(answer.summary)
