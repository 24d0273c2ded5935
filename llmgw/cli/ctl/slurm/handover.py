"""Lending and reclaiming."""

from typing import Annotated

import typer

from llmgw.cli.client import Admin, connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.ctl.maintenance import ReasonOption
from llmgw.cli.ctl.moves import DeadlineOption, DryRunOption, GraceOption, announce, times, try_out
from llmgw.cli.ctl.slurm.settings import NodesArgument, start
from llmgw.cli.follow import wait_for
from llmgw.cli.node_add import split_commas
from llmgw.cli.output import one_line, say, show_json
from llmgw.cli.placement_text import show_moves
from llmgw.util.errors import Refused

ForceOption = Annotated[
    bool,
    typer.Option("--force", help="Even if a model falls below its keep_serving, or loses its last replica."),
]


def _insist(client: Admin, nodes: list[str], unwanted: tuple[str, str], words: str) -> None:
    """A handover that was reversed also comes to rest, which a script must not take for success."""
    phases = {each["node"]: each["phase"] for each in client.get("/slurm")["nodes"]}
    if others := [node for node in nodes if phases.get(node, "llmgw") in unwanted]:
        raise Refused(f"{', '.join(others)}: {words}; `llmgw ctl events` shows by whom")


def lend(
    nodes: NodesArgument,
    reason: ReasonOption = "",
    force: ForceOption = False,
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
    """Move the nodes' replicas away, and then let Slurm use them."""
    request = {
        "nodes": split_commas(nodes),
        "reason": reason,
        "force": force,
        "dry_run": dry_run,
        **times(grace, deadline),
    }
    client = connect(config, admin, token_file)
    lending = client.post("/slurm/lend", request)
    refusals = "\n".join(one_line(f"{node} is not lent: {why}") for node, why in lending["refused"].items())
    if as_json:
        show_json(lending)
    elif dry_run and lending["lent"]:
        show_moves(lending["moves"])
    if lending["operations"]:
        if refusals and not no_wait:
            say(refusals)
        announce(lending)
        wait_for(client, lending["operations"], plain=plain, no_wait=no_wait)
        if not no_wait:
            _insist(client, lending["lent"], ("llmgw", "reclaiming"), "reclaimed before the lend had ended")
    if refusals:
        raise Refused(refusals)


def reclaim(
    nodes: NodesArgument,
    reason: ReasonOption = "",
    deadline: Annotated[
        str | None, typer.Option(metavar="DURATION", help="When the jobs that are left are requeued.")
    ] = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Let Slurm start nothing more on the nodes, and take each back after its last job."""
    request = {"nodes": split_commas(nodes), "reason": reason, "deadline": times(None, deadline)["deadline"]}
    client = connect(config, admin, token_file)
    if dry_run:
        try_out(client, "/slurm/reclaim", request, as_json=as_json)
        return
    start(client, "reclaim", request, as_json, plain, no_wait)
    if not no_wait:
        _insist(client, split_commas(nodes), ("lent", "lending"), "lent again before the reclaim had ended")
