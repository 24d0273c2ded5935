"""Racks, feeds and other domains."""

from typing import Annotated

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import (
    AdminOption,
    ConfigOption,
    JsonOption,
    NoWaitOption,
    PlainOption,
    TokenFileOption,
    pass_down,
)
from llmgw.cli.ctl.maintenance import ReasonOption
from llmgw.cli.ctl.moves import DeadlineOption, DryRunOption, GraceOption, carry_out, times, try_out
from llmgw.cli.output import one_line, show, show_json
from llmgw.cli.placement_text import show_draws

app = typer.Typer()
DomainArgument = Annotated[str, typer.Argument(metavar="DOMAIN", help="Such as rack:r1 or pdu:p2.")]


@app.callback(invoke_without_command=True)
def facility(
    context: typer.Context,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the domains with their power and holds; or hold or release one."""
    if context.invoked_subcommand:
        pass_down(context, config, admin, token_file)
        assert context.default_map is not None
        context.default_map[context.invoked_subcommand]["as_json"] = as_json
    else:
        (show_json if as_json else show_draws)(connect(config, admin, token_file).get("/facility"))


@app.command()
def hold(
    domain: DomainArgument,
    drain: Annotated[bool, typer.Option("--drain", help="Also move its replicas away.")] = False,
    reason: ReasonOption = "",
    grace: GraceOption = None,
    deadline: DeadlineOption = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Place nothing new in a domain, until it is released."""
    request = {
        "domain": domain,
        "drain": drain,
        "reason": reason,
        "dry_run": dry_run,
        **times(grace, deadline),
    }
    client = connect(config, admin, token_file)
    carry_out(client, client.post("/facility/hold", request), as_json=as_json, plain=plain, no_wait=no_wait)


@app.command()
def release(
    domain: DomainArgument,
    reason: ReasonOption = "",
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """End a hold. Other claims on its nodes stay."""
    client, request = connect(config, admin, token_file), {"domain": domain, "reason": reason}
    if dry_run:
        try_out(client, "/facility/release", request, as_json=as_json)
        return
    released = client.post("/facility/release", request)
    if as_json:
        show_json(released)
        return
    show(one_line(f"{released['domain']} is released"))
    for node, owners in released["still_out"].items():
        show(one_line(f"{node} stays out of service, for {', '.join(owners)}"))
