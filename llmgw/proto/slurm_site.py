"""A site's own settings for llmgw's Slurm."""

from typing import Annotated

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.names import NodeId, Sentence

PARTITION_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
VALUE = r"^[A-Za-z0-9_.,:=/+@-]+$"
"""Nothing that would end a value or a line of slurm.conf, or start a comment."""
LONGEST_FILE = 256 * 1024
SLURM_SAYS = "Of the site's settings it says: "
"""In a machine's error, before the words of a Slurm that cannot read the settings in force."""

Options = dict[
    Annotated[str, StringConstraints(pattern=r"^[A-Za-z]+$")],
    Annotated[str, StringConstraints(pattern=VALUE)],
]


class Partition(Message):
    """One of the site's partitions, or its changes to the built-in one."""

    name: Annotated[str, StringConstraints(pattern=PARTITION_NAME)]
    nodes: list[NodeId] | None = None
    """None means all. A name counts only while it is one of Slurm's nodes."""
    options: Options = Field(default_factory=dict)


class Site(Message):
    """What a site's file says. Each key has the spelling of Slurm's manual."""

    options: Options = Field(default_factory=dict)
    partitions: list[Partition] = Field(default_factory=list)


class SiteFile(Message):
    """The file as an admin gave it, and what was read from it."""

    text: str
    site: Site
    author: str
    at: float
    checked_for: list[str]
    """The controller, the cluster's name and the built-in partition's."""


class Proposal(Message):
    """A change to the site's settings that Slurm has yet to check. No daemon is given it until then."""

    id: str
    file: SiteFile | None
    """None removes them."""
    author: str
    checkers: list[str]
    """The controller, and a node for each other release of Slurm."""


class Verdict(Message):
    """What one machine's Slurm has made of a proposal."""

    id: Annotated[str, StringConstraints(max_length=64)]
    refusal: Sentence = ""
    by_slurm: bool = False
    """The refusal is in Slurm's own words, and is about something that the file says."""


class SiteView(Message):
    """What `llmgw ctl slurm config show` shows."""

    text: str | None
    """The file that is in force, if any."""
    author: str | None
    at: float | None
    lines: list[str]
    """What slurm.conf has of it now, with every partition."""
    notes: list[str]
