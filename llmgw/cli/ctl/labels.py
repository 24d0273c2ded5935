"""Labelling nodes."""

from itertools import takewhile
from typing import Annotated

import typer

from llmgw.cli.session import Session, command


@command(dry_run=True)
def label(
    session: Session, words: Annotated[list[str], typer.Argument(metavar="NODE... key=value|key-...")]
) -> None:
    """Set or remove labels. llmgw.io/site, room, row, rack and pdu say where a node is."""
    from llmgw.proto.actions.maintenance import LABEL, label_changes

    # The last word is a change in any case, so that a mistake in it is named.
    nodes = [words[0], *takewhile(lambda word: "=" not in word and not word.endswith("-"), words[1:-1])]
    session.run(LABEL, nodes=nodes, **label_changes(words[len(nodes) :]))
