"""`llmgw node roll`."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.client import Admin, segment
from llmgw.cli.config import expand_home
from llmgw.cli.follow import follow, how_to_attach, refuse_failed
from llmgw.cli.output import one_line, say, show, show_table
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_duration

OUTPUT_LINES = 40


def _duration(words: str) -> Any:
    return typer.Option(metavar="DURATION", help=words)


@command(dry_run=True, follows=True)
def roll(
    session: Session,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NODE...", help="Names, or a host list.")
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Every node but the head, Slurm's controller and the NFS server.")
    ] = False,
    domain: Annotated[
        str | None, typer.Option(metavar="KIND:NAME", help="As --all, but only those in, say, rack:r1.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Leave out this node, or this host list.")
    ] = None,
    run: Annotated[
        Path | None, typer.Option(metavar="SCRIPT", help="A file to run once on each, as root.")
    ] = None,
    reboot: Annotated[bool, typer.Option("--reboot", help="Reboot each, after the script.")] = False,
    check: Annotated[
        Path | None, typer.Option(metavar="SCRIPT", help="A file that must succeed before a node returns.")
    ] = None,
    max_unavailable: Annotated[
        int | None, typer.Option(metavar="N", help="How many nodes of a rack go at a time. Default: 1.")
    ] = None,
    script_timeout: Annotated[str | None, _duration("For each script. Default: 1h.")] = None,
    reboot_timeout: Annotated[str | None, _duration("For a node to come back. Default: 20m.")] = None,
    grace: Annotated[str | None, _duration("As for `ctl drain`, from the start of each turn.")] = None,
    deadline: Annotated[str | None, _duration("As for `ctl drain`, from the start of each turn.")] = None,
    resume: Annotated[
        bool | None,
        typer.Option(
            "--resume/--start-over",
            help="Whether to skip the nodes that an unfinished roll has done. Default: if it made the same change.",
            show_default=False,
        ),
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Shown to whoever wonders why.")] = None,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="End the roll after the nodes that it has begun to change.")
    ] = False,
    status: Annotated[bool, typer.Option("--status", help="Show the latest roll.")] = False,
    output: Annotated[
        str | None, typer.Option(metavar="NODE", help="Show what its last scripts have printed.")
    ] = None,
) -> None:
    """Drain nodes rack by rack, run a script on them, reboot them, check them and return them."""
    typed = {
        "nodes": names or None,
        "all": every or None,
        "domain": domain,
        "exclude": exclude or None,
        "run": read_script(run, "--run") if run else None,
        "reboot": reboot or None,
        "check": read_script(check, "--check") if check else None,
        "max_unavailable": max_unavailable,
        "script_timeout": script_timeout,
        "reboot_timeout": reboot_timeout,
        "grace": grace,
        "deadline": deadline,
        "resume": resume,
        "reason": reason,
    }
    typed = {name: value for name, value in typed.items() if value is not None}
    if sum((bool(typed) or session.dry_run, cancel, status, output is not None)) > 1:
        raise BadInput("--cancel, --status and --output each go alone, with no nodes and no other such flag")
    if status:
        session.show(session.client.get("/roll"), _show_status)
    elif output is not None:
        session.show(session.client.get(f"/roll/output/{segment(output)}"), _show_output)
    else:
        _start_or_cancel(session, typed, cancel)


def read_script(file: Path, flag: str) -> dict[str, str]:
    """Editors on Windows also save UTF-16. The request itself drops their carriage returns."""
    from llmgw.proto.rolls import LARGEST_SCRIPT, TOO_LARGE

    most = 4 * LARGEST_SCRIPT
    try:
        with expand_home(file).open("rb") as opened:
            content = opened.read(most + 1)
    except OSError as error:
        raise BadInput(
            f"{flag} takes a file on this machine, and {file} cannot be read: {error.strerror}"
        ) from None
    if len(content) > most:
        raise BadInput(f"{flag}: {TOO_LARGE}")
    try:
        return {"name": file.name, "text": content.decode(json.detect_encoding(content))}
    except UnicodeDecodeError as error:
        # A guess at its encoding could change what root does.
        line = content.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{flag}: line {line} of {file} is not UTF-8 text; save the script as UTF-8") from None


def _start_or_cancel(session: Session, typed: dict[str, Any], cancel: bool) -> None:
    from llmgw.proto.actions.rolls import CANCEL_ROLL, ROLL_NODES

    if cancel:
        answer = session.send(CANCEL_ROLL, CANCEL_ROLL.parse({}))
    else:
        answer = session.send(ROLL_NODES, ROLL_NODES.parse(typed, as_flags=True))
    client, found, ended = session.client, answer.result.model_dump(mode="json"), []
    for line in (answer.summary, *answer.warnings):
        (show if session.dry_run and not session.as_json else say)(one_line(line))
    if session.no_wait and not session.dry_run:
        say(f"Follow it with {how_to_attach(client, answer.operations)}")
    elif not session.dry_run:
        ended = follow(client, answer.operations, plain=session.plain)
        found = client.get("/roll")
    if session.as_json or session.dry_run or not session.no_wait:
        session.show(found, _show_nodes)
    failed = [node["node"] for node in found["nodes"] if node["state"] == "failed"] if ended else []
    for node in failed:
        _say_last_lines(client, node)
    # Whoever cancels has got what they asked for, unless a node failed meanwhile.
    if failed or not cancel:
        refuse_failed(ended)


def _say_last_lines(client: Admin, node: str) -> None:
    from llmgw.util.errors import NotFound

    try:
        outputs = client.get(f"/roll/output/{segment(node)}")["outputs"]
    except NotFound:
        return  # It was removed.
    if outputs:
        step, text = list(outputs.items())[-1]
        say(f"The {step} on {node} printed:" if text.strip() else f"The {step} on {node} printed nothing.")
        for line in text.splitlines()[-OUTPUT_LINES:]:
            say(f"  {line}")
        if len(text.splitlines()) > OUTPUT_LINES:
            say(f"`{shlex.join(['llmgw', 'node', 'roll', '--output', node, *client.flags])}` shows more.")


def _show_output(found: dict[str, Any]) -> None:
    for step, text in found["outputs"].items():
        say(f"The {step} on {found['node']} printed:")
        show(text.rstrip("\n"))
    if not found["outputs"]:
        say(f"No script has run on {found['node']} in its last turn, or in the last 7 days.")


def _show_status(found: dict[str, Any]) -> None:
    show(f"{'cancelled' if found['cancelled'] else found['state']}: {found['step']}")
    _show_nodes(found)


def _show_nodes(found: dict[str, Any]) -> None:
    waiting = {None: "would be rolled", "running": "waiting"}.get(found["state"], "not reached")
    words = {"waiting": waiting, "skipped": "left out"}
    rows = (
        [
            node["node"],
            node["rack"],
            words.get(node["state"], node["state"]),
            format_duration(node["seconds"]) if node["seconds"] else None,
            node["kernel"],
            node["driver_version"],
            node["detail"],
        ]
        for node in found["nodes"]
    )
    show_table(["NODE", "RACK", "RESULT", "TOOK", "KERNEL", "DRIVER", "DETAIL"], rows)
