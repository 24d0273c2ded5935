"""What is served."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin, connect, segment
from llmgw.cli.config import (
    AdminOption,
    ConfigOption,
    JsonOption,
    NoWaitOption,
    PlainOption,
    TokenFileOption,
    read_file_or_stdin,
)
from llmgw.cli.ctl.moves import DryRunOption, try_out
from llmgw.cli.follow import wait_for
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.cli.placement_text import show_moves
from llmgw.util.errors import NeedsConsent, Refused

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]
YesOption = Annotated[
    bool,
    typer.Option(
        "--yes",
        "-y",
        help="Stop a model's only replica, or go below keep_serving, if its new version needs the room.",
    ),
]


def _with_consent(client: Admin, path: str, request: dict[str, Any], yes: bool) -> Any:
    try:
        return client.post(path, request | {"may_interrupt": True} if yes else request)
    except NeedsConsent as error:
        if not (sys.stdin.isatty() and sys.stderr.isatty()):
            raise Refused(f"{error}; run it again with --yes to accept that") from None
        say(f"{error}.")
        if not typer.confirm("Stop it and go on?", err=True):
            raise Refused("nothing was changed") from None
    return _with_consent(client, path, request, yes=True)


def _row(model: dict[str, Any]) -> list[object]:
    serving = None if model["endpoints"] else f"{model['serving']}/{model['replicas']}"
    serving = "{} ({}-{})".format(serving, *model["range"]) if model["range"] else serving
    aliases = f"; also called {', '.join(model['aliases'])}" if model["aliases"] else ""
    source = model["source"] or " ".join(model["endpoints"])
    return [model["name"], model["state"], serving, model["version"], source, model["detail"] + aliases]


def _tell(change: dict[str, Any], *, dry_run: bool = False) -> None:
    verb = "would be " if dry_run else ""
    source = f" ({change['source']})" if change.get("source") else ""
    show(one_line(f"{change['model']}: {verb}{change['action']}{source}"))
    for note in change["notes"]:
        say(one_line(note))
    if dry_run and change.get("estimate"):
        from llmgw.cli.ctl.estimate import show_estimate

        show_estimate(change["estimate"])


def models(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the models."""
    found = connect(config, admin, token_file).get("/models")
    if as_json:
        show_json(found)
        return
    show_table(
        ["MODEL", "STATE", "SERVING", "VERSION", "SOURCE", "DETAIL"],
        map(_row, found),
        empty="No models; add some with `llmgw ctl apply -f models.yaml`.",
    )


def apply(
    file: Annotated[
        Path,
        typer.Option("-f", "--file", metavar="FILE", readable=False, help="models.yaml, or - for stdin."),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check, and say what would change.")] = False,
    stage: Annotated[
        bool, typer.Option("--stage", help="Also copy the weights to every node that could run it.")
    ] = False,
    yes: YesOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Create or update the models in a file. Models that it does not name stay."""
    from llmgw.proto.models import ModelsFile

    wanted = read_file_or_stdin(file, ModelsFile).model_dump(mode="json", exclude_unset=True)
    client = connect(config, admin, token_file)
    changes = _with_consent(
        client, "/apply", {"models": wanted["models"], "dry_run": dry_run, "stage": stage}, yes
    )
    if as_json:
        show_json(changes)
    else:
        for change in changes:
            _tell(change, dry_run=dry_run)
        if dry_run:
            show_moves([move for change in changes for move in change["moves"]])
    if not changes:
        say("The file names no model, so nothing changed.")
    if not dry_run:
        ids = [change.get(key) or "" for change in changes for key in ("operation", "staging")]
        wait_for(client, ids, plain=plain, no_wait=no_wait)


def scale(
    model: ModelArgument,
    replicas: Annotated[int, typer.Argument(metavar="N", min=0, help="How many replicas.")],
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Set the number of a model's replicas."""
    client, request = connect(config, admin, token_file), {"model": model, "replicas": replicas}
    if dry_run:
        try_out(client, "/scale", request, as_json=as_json)
        return
    change = client.post("/scale", request)
    (show_json if as_json else _tell)(change)
    wait_for(client, [change["operation"]], plain=plain, no_wait=no_wait)


def rollback(
    model: ModelArgument,
    yes: YesOption = False,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Return a model to the last other version that served."""
    client = connect(config, admin, token_file)
    change = _with_consent(client, "/rollback", {"model": model}, yes)
    (show_json if as_json else _tell)(change)
    wait_for(client, [change["operation"]], plain=plain, no_wait=no_wait)


def delete(
    model: ModelArgument,
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Stop serving a model. Open requests finish first."""
    client = connect(config, admin, token_file)
    change = client.delete(f"/models/{segment(model)}")
    (show_json if as_json else _tell)(change)
    wait_for(client, [change["operation"]], plain=plain, no_wait=no_wait)
