"""`llmgw server replace-token`. It works on the state and not the API, so the token alone cannot run it."""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from llmgw.cli.asking import confirm
from llmgw.cli.config import ConfigOption, JsonOption, load_config
from llmgw.cli.moments import moment
from llmgw.cli.output import say, show_json, show_table
from llmgw.util.readable import count, few, format_moment

if TYPE_CHECKING:
    from llmgw.control.access.theft import Finding


def _show(found: "list[Finding]") -> None:
    rows = [[what, grant.account, grant.author, format_moment(grant.at)] for grant, what in found]
    show_table(["WHAT", "ACCOUNT", "MADE BY", "MADE"], rows, empty="Nothing that it made is still in force")


def replace_token(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Revoke only what was made from then on. Default: the token's start."
        ),
    ] = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Revoke nothing, for a token that was not stolen.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what was made with it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Revoke without asking. Needed in a script.")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace the admin token on all servers, and revoke the keys, tokens, passwords and roles that it gave."""
    from llmgw.control.access import admin_token, theft
    from llmgw.server.state import open_existing
    from llmgw.store import replaced_tokens

    start, settings = moment("--since", since), load_config(config)
    with closing(open_existing(settings).store) as store:
        with store.reading() as db:
            start = replaced_tokens.last_replaced_at(db) if start is None else start
            suspected = theft.suspects(db, start)
            found = theft.findings(db, suspected)
        if not as_json:
            _show(found)
        if not dry_run:
            if found and not keep and not yes:
                confirm(f"Replace the token, and revoke {count(len(found), 'thing')}?")
            listed = found
            with store.writing() as db:
                admin_token.replace(db, settings)
                if not keep:
                    found = theft.revoke(db, start)
            with store.reading() as db:
                admin_token.update_file(db, settings)
            if not as_json and (late := [each for each in found if each not in listed]):
                say("Made since that list, and revoked too:")
                _show(late)
    if as_json:
        made = [
            {"kind": g.kind, "what": what, "account": g.account, "by": g.author, "at": g.at}
            for g, what in found
        ]
        show_json({"made": made, "revoked": not (dry_run or keep), "suspects": suspected})
    if dry_run:
        return
    say(
        f"The new admin token is in {settings.admin_token_file}. Take a new backup: earlier ones hold the old token"
    )
    if keep:
        say("Nothing that was made with the old token is revoked")
    else:
        say(
            f"Revoked {count(len(found), 'thing')}, and ended the sessions of {few(list(suspected))}.\n"
            "Accounts stay, as do changes to nodes, models, groups, budgets, limits and Slurm, and an admin is "
            "root on every node. "
            f"Check them with `llmgw ctl events --kind audit --since {int(start) or '400d'} -n 10000`"
        )
