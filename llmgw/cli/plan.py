"""`llmgw plan`: placement for a fleet file, with no cluster."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmgw.cli import placement_text as text
from llmgw.cli.config import JsonOption, read_file_or_stdin
from llmgw.cli.output import say, show, show_json, show_table
from llmgw.util.errors import BadInput

if TYPE_CHECKING:
    from llmgw.proto.fleet import Fleet

UNPLACED = 3


def plan(
    file: Annotated[
        Path,
        typer.Argument(metavar="FLEET.yaml", readable=False, help="A fleet file, or - for standard input."),
    ],
    explain: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Say which rule rejects how many nodes for this model."),
    ] = None,
    headroom: Annotated[bool, typer.Option("--headroom", help="Say how many more replicas fit.")] = False,
    drain: Annotated[
        list[str] | None,
        typer.Option(metavar="NODE", help="Show the moves that draining this node would make."),
    ] = None,
    hold: Annotated[
        list[str] | None,
        typer.Option(metavar="DOMAIN", help="Show the moves that emptying this domain would make."),
    ] = None,
    grace: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="When --drain and --hold stop what has nowhere to go."),
    ] = None,
    replay: Annotated[
        Path | None,
        typer.Option(
            metavar="LOAD.csv", readable=False, help="Show what lending by demand would do with this load."
        ),
    ] = None,
    notice: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="With --replay: how long jobs get to save their state. Default: 2m."
        ),
    ] = None,
    load_time: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="With --replay: how long a replica takes to load. Default: 3m."
        ),
    ] = None,
    spare_gpus: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="With --replay: GPUs to keep free beyond the recent peak."),
    ] = None,
    chart: Annotated[
        Path | None,
        typer.Option(metavar="FILE.svg", readable=False, help="With --replay: draw who had the GPUs."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Place a fleet file's models, with no cluster running. Exits with 3 if a replica has no place."""
    from llmgw.config.fleet_file import FleetFile
    from llmgw.placement import dry_run, what_if
    from llmgw.placement.explain import explain as explanation_of
    from llmgw.placement.files import to_fleet
    from llmgw.placement.headroom import headroom as headroom_of
    from llmgw.proto.facility import clashes
    from llmgw.util.errors import NotFound

    if (explain is not None) + headroom + bool(drain or hold) + (replay is not None) > 1:
        raise BadInput(
            "--explain, --headroom, --replay and --drain or --hold each print their own answer; give one of them"
        )
    of_replay = {"--notice": notice, "--load-time": load_time, "--spare-gpus": spare_gpus, "--chart": chart}
    for flag, value in of_replay.items():
        if value is not None and replay is None:
            raise BadInput(f"{flag} belongs to a replay; add --replay LOAD.csv")
    if str(file) == str(replay) == "-":
        raise BadInput("only one of the two files can be standard input; name the other")
    seconds = None if grace is None else _duration("--grace", grace)
    # A replay's clock starts at zero.
    now = time.time() if replay is None else 0.0
    fleet_file = read_file_or_stdin(file, FleetFile)
    fleet = to_fleet(fleet_file, now)
    if not (fleet.nodes or fleet.models):
        raise BadInput(
            f"{file} has no `nodes` and no `models`; `llmgw ctl export` writes a file to start from"
        )
    if found := clashes({node.id: node.labels for node in fleet.nodes}):
        raise BadInput(f"{file}: {found[0].what}; {found[0].advice}")
    for warning in what_if.unmatched(fleet):
        say(f"warning: {warning}")

    if replay is not None:
        from llmgw.cli.replay import run
        from llmgw.proto.slurm_auto import DEFAULT_LOAD_TIME, DEFAULT_NOTICE, AutoSettings

        settings = AutoSettings(
            spare_gpus=spare_gpus, notice=DEFAULT_NOTICE if notice is None else _duration("--notice", notice)
        )
        loading = DEFAULT_LOAD_TIME if load_time is None else _duration("--load-time", load_time)
        run(fleet_file, fleet, replay, settings, loading, chart, as_json)
        short = False
    elif explain is not None:
        try:
            explanation = explanation_of(fleet, explain, now).model_dump(mode="json")
        except NotFound as error:
            raise BadInput(str(error)) from None
        (show_json if as_json else text.show_explanation)(explanation)
        short = any(not each["waits"] for each in explanation["unplaced"])
    elif headroom:
        (show_json if as_json else text.show_headroom)(
            [r.model_dump(mode="json") for r in headroom_of(fleet, now)]
        )
        short = False
    elif drain or hold:
        # A file that lists no replicas has nothing to move until its models are placed.
        grace_ends = None if seconds is None else now + seconds
        emptied = what_if.emptied(dry_run.filled(fleet, now), drain or [], hold or [], grace_ends)
        moves = dry_run.moves(emptied, now)
        (show_json if as_json else text.show_moves)([move.model_dump(mode="json") for move in moves])
        short = any(m.action in ("unplaced", "blocked") or (m.action == "stop" and m.at) for m in moves)
    else:
        result = _outcome(fleet, now)
        (show_json if as_json else _show)(result)
        short = bool(result["unplaced"])
    if short:
        raise typer.Exit(UNPLACED)


def _duration(flag: str, text: str) -> float:
    from llmgw.proto.units import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def _outcome(fleet: "Fleet", now: float) -> dict[str, Any]:
    """Where everything ends up, once preemptions, drains and updates have run their course."""
    from llmgw.placement.dry_run import play
    from llmgw.placement.power import draws

    outcome = play(fleet, now)
    before = {replica.id for replica in fleet.replicas}
    running = [each for each in outcome.fleet.replicas if each.phase == "serving" and each.answers]
    return {
        "placed": [
            {
                "model": each.model,
                "replica": each.id if each.id in before else None,
                "shards": [asdict(shard) for shard in each.shards],
            }
            for each in sorted(running, key=lambda each: (each.model, each.id not in before, each.id))
        ],
        "unplaced": [asdict(each) for each in outcome.plan.unplaced],
        "stopped": [
            {"model": move.model, "replica": move.replica, "reason": move.reason}
            for move in outcome.moves
            if move.action in ("stop", "move")
        ],
        # Nothing has been measured of a fleet as it will be. What the file measures is in `declared`.
        "domains": [row.model_dump(mode="json") | {"measured": None} for row in draws(outcome.fleet)],
    }


def _show(result: dict[str, Any]) -> None:
    rows = [
        (each["model"], each["replica"] or "new", text.where(each["shards"])) for each in result["placed"]
    ]
    show_table(("MODEL", "REPLICA", "NODES"), rows, empty="Nothing is placed.")
    if result["stopped"]:
        show("")
        show_table(("MODEL", "STOPPED", "WHY"), [tuple(each.values()) for each in result["stopped"]])
    if capped := [row for row in result["domains"] if row["cap"] is not None]:
        show("")
        text.show_draws(capped)
    if result["unplaced"]:
        show("")
        text.show_unplaced(result["unplaced"])
