"""Slurm's members, shared path and containers."""

from typing import Annotated, Literal

import typer

from llmgw.cli.session import Session, command


@command(dry_run=True, follows=True)
def nodes(
    session: Session,
    change: Annotated[Literal["add", "remove"], typer.Argument(metavar="add|remove")],
    names: Annotated[list[str], typer.Argument(metavar="NODE...", help="Names, or a host list.")],
    name: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NODE=NAME", help="With --existing: what Slurm calls a node."),
    ] = None,
) -> None:
    """Change which nodes may be lent. One with jobs cannot be removed."""
    from llmgw.proto.actions.slurm import CHANGE_NODES

    session.run(CHANGE_NODES, **{change: names, "names": name})


@command(dry_run=True, follows=True)
def shared(
    session: Session,
    path: Annotated[str, typer.Argument(metavar="PATH|none")],
    server: Annotated[str | None, typer.Option(metavar="NODE", help="Export it from this node.")] = None,
    nfs: Annotated[
        str | None, typer.Option(metavar="HOST:PATH", help="Mount it from your NFS server.")
    ] = None,
) -> None:
    """Give every machine one folder. With neither option, it is taken to be there already."""
    from llmgw.proto.actions.slurm import SET_SHARED_PATH

    session.run(
        SET_SHARED_PATH, shared=None if path == "none" else {"path": path, "server": server, "nfs": nfs}
    )


@command(dry_run=True, follows=True)
def containers(
    session: Session,
    state: Annotated[Literal["on", "off"], typer.Argument(metavar="on|off")],
    sha256: Annotated[
        list[str] | None, typer.Option("--sha256", metavar="FILE=DIGEST", help="Of a download. Repeatable.")
    ] = None,
) -> None:
    """Let jobs run in containers, with enroot and pyxis."""
    from llmgw.proto.actions.slurm import SET_CONTAINERS

    session.run(SET_CONTAINERS, on=state == "on", digests=sha256)
