"""The site's own settings."""

from pathlib import Path
from typing import Annotated

import typer

from llmgw.cli.config import expand_home, read_source
from llmgw.cli.ctl.declared import group_app
from llmgw.cli.output import say, show, show_json
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput

app = group_app("slurm", "config", help="Add your own partitions, limits and priorities to slurm.conf.")


def _read(path: Path) -> str:
    from llmgw.proto.slurm_site import LONGEST_FILE
    from llmgw.util.text import decode

    content, _ = read_source(expand_home(path), LONGEST_FILE)
    if len(content) > LONGEST_FILE:
        raise BadInput(f"{path} has over {LONGEST_FILE // 1024} KiB; give only your own lines of slurm.conf")
    return decode(content)


@app.command("set")
@command(dry_run=True, follows=True)
def set_config(
    session: Session,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Lines of slurm.conf, or - for standard input.")
    ],
) -> None:
    """Replace your settings with a file's. The present ones stay unless Slurm takes the new."""
    from llmgw.proto.actions.slurm import SET_CONFIG

    session.run(SET_CONFIG, text=_read(file))


@app.command("show")
@command()
def show_config(
    session: Session,
    lines: Annotated[
        bool, typer.Option("--lines", help="Print the lines of slurm.conf that it gives.")
    ] = False,
) -> None:
    """Print the file that is in force."""
    found = session.client.get("/slurm/config")
    if session.as_json:
        show_json(found)
        return
    if lines:
        show("\n".join(found["lines"]))
    elif found["text"] is None:
        say("There are no settings of your own; `llmgw ctl slurm config set FILE` adds some.")
    else:
        show("\n".join(found["text"].splitlines()))
    for note in found["notes"]:
        say(note)
