"""`node roll`: what is asked for, how far it has got, and what its workflow's activities exchange."""

import hashlib
import re
from collections.abc import Collection
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Outcome, Ref
from llmgw.proto.facility import Domain
from llmgw.proto.maintenance import Status
from llmgw.proto.names import NodeId
from llmgw.proto.turns import REBOOT_TIMEOUT, SCRIPT_TIMEOUT, Owner, Script, Work
from llmgw.proto.units import Duration
from llmgw.proto.views import Body, OperationState
from llmgw.util.readable import format_size

ROLL = Ref(id="roll", kind="RollNodes")
OWNER: Owner = "roll"
LARGEST_SCRIPT = 256 * 2**10
LONGEST_TIMEOUT = 86400.0
TOO_LARGE = f"a script may have up to {format_size(LARGEST_SCRIPT)}; have it download what else it needs"

Stage = Literal["waiting", "running", "done", "failed", "skipped"]
Timeout = Annotated[Duration, Field(ge=1, le=LONGEST_TIMEOUT)]


def _as_unix_text(text: str) -> str:
    """A byte order mark hides `#!` from the kernel, and a carriage return becomes part of each line's last word."""
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("the script is not text; give a script, and not a program or an archive")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not text.strip():
        raise ValueError("the script is empty")
    if len(text.encode()) > LARGEST_SCRIPT:
        raise ValueError(TOO_LARGE)
    return text


def _plain_name(name: str) -> str:
    if not name.isprintable():
        raise ValueError("the script's name holds a control character; rename the file")
    return name


class ScriptFile(Body):
    """A script, with the name by which it is shown."""

    name: Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_plain_name)]
    text: Annotated[str, AfterValidator(_as_unix_text)] = Field(repr=False)

    def named(self) -> Script:
        return Script(name=self.name, sha256=hashlib.sha256(self.text.encode()).hexdigest())


class RollRequest(Body):
    """The nodes to roll, and what to do on each."""

    nodes: list[NodeId] = Field(default_factory=list, max_length=10_000)
    all: bool = False
    domain: Domain | None = None
    exclude: list[NodeId] = Field(default_factory=list, max_length=10_000)
    run: ScriptFile | None = None
    reboot: bool = False
    check: ScriptFile | None = None
    max_unavailable: int = Field(1, ge=1, le=100)
    script_timeout: Timeout = SCRIPT_TIMEOUT
    reboot_timeout: Timeout = REBOOT_TIMEOUT
    grace: Duration | None = None
    deadline: Duration | None = None
    resume: bool | None = None
    """Whether to skip the nodes that an unfinished roll has done. Left out: if `run` and `reboot` are the same."""
    reason: str = Field("", max_length=500)
    dry_run: bool = False

    @model_validator(mode="after")
    def _one_way_to_choose(self) -> Self:
        if sum((bool(self.nodes), self.all, self.domain is not None)) != 1:
            raise ValueError("name the nodes, or give --all or --domain, and only one of those")
        return self

    def work(self) -> Work:
        return Work(
            script=self.run.named() if self.run else None,
            reboot=self.reboot,
            check=self.check.named() if self.check else None,
            script_timeout=self.script_timeout,
            reboot_timeout=self.reboot_timeout,
            grace=self.grace,
            deadline=self.deadline,
        )


class Stop(Message):
    """One node's place in a roll."""

    node: str
    rack: str | None
    duties: list[str] = Field(default_factory=list)
    """What the cluster loses while it is down, such as Slurm's controller. Such a node is rolled alone."""
    state: Stage = "waiting"
    detail: str = ""
    seconds: float | None = None
    """How long its turn took."""


class PastRoll(Message):
    """What an earlier roll has done, and left undone."""

    change: str
    ended_at: float
    stopped: bool
    """It failed or was cancelled."""
    done: list[str]
    undone: dict[str, str]
    """With the series of each node's turn."""

    @property
    def nodes(self) -> set[str]:
        return {*self.done, *self.undone}

    def is_unfinished_for(self, ids: Collection[str]) -> bool:
        return not (self.nodes if self.stopped else set(self.undone)).isdisjoint(ids)


class Roll(Message):
    """The intent of the operation `roll`, and what has happened so far."""

    series: str
    continued: dict[str, str] = Field(default_factory=dict)
    """The series of the nodes that an earlier roll of the same change has left undone."""
    work: Work
    reason: str
    max_unavailable: int
    stops: list[Stop]
    by_name: bool = False
    earlier: list[PastRoll] = Field(default_factory=list)
    cancelled_by: str | None = None

    def series_of(self, node: str) -> str:
        return self.continued.get(node, self.series)

    def at(self, *states: Stage) -> list[Stop]:
        return [stop for stop in self.stops if stop.state in states]

    @property
    def stopping(self) -> bool:
        return self.cancelled_by is not None or bool(self.at("failed"))


class NodeRoll(Stop):
    """One node of a roll, with the versions that it reports now."""

    kernel: str = ""
    driver_version: str | None = None


class RollView(Message):
    """A roll, node by node in its order."""

    operation: str = ROLL.id
    state: OperationState | None
    """None for a dry run."""
    cancelled: bool = False
    step: str
    author: str
    reason: str
    work: Work
    max_unavailable: int
    nodes: list[NodeRoll]


class NodeOutput(Message):
    """The end of what a node's last scripts have printed."""

    node: str
    outputs: dict[str, str]
    """By step: `script` and `check script`."""


class RollStatus(Status):
    """How far a roll has got."""

    to_collect: bool = False
    """A turn has ended, and the roll has yet to record that."""
    running: list[str] = Field(default_factory=list)
    next: str | None = None
    """The node whose turn may begin now."""
    held_back: bool = False
    """There is room for another turn, and no node can have it yet."""


READ_ROLL: Call[Ref, RollStatus] = Call("read_roll", "Read how far the roll has got", RollStatus)
BEGIN_TURN: Call[str, bool] = Call("begin_turn", "Begin a node's turn", bool)
COLLECT_TURNS: Call[Ref, None] = Call("collect_turns", "Record the turns that have ended")
FINISH_ROLL: Call[Outcome, bool] = Call("finish_roll", "Record the outcome", bool)
