"""One node's turn of maintenance: what is asked for, how far it has got, and what its activities exchange.

Scripts and their output may hold secrets. They travel through the agent API, and never through Temporal.
"""

import hashlib
from typing import Annotated, Literal, get_args

from pydantic import Field, StringConstraints

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref
from llmgw.proto.maintenance import Status
from llmgw.proto.names import Sentence, Sha256

Owner = Literal["roll", "repair"]
"""The features that give nodes turns. Each is the owner of its claims."""
OWNERS: tuple[Owner, ...] = get_args(Owner)
Step = Literal["drain", "script", "reset", "reboot", "check", "check script", "return"]
Token = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{1,64}$")]

FEATURE = "maintenance"
SCRIPT_TIMEOUT = 3600.0
REBOOT_TIMEOUT = 1200.0
ScriptFate = Literal["ended", "unanswered", "lost earlier"]
"""Of a script that has not succeeded. `ended`: the node has said how, or that it cannot tell. `unanswered`: the node
has said nothing. `lost earlier`: an earlier turn started it, and its end was never recorded.
"""
LONGEST_OUTPUT = 64 * 2**10
"""Bytes. Of more, the end is kept."""


def turn_ref(node: str, owner: str) -> Ref:
    return Ref(id=f"maintain/{node}/{owner}", kind="MaintainNode", subject=f"{node}/{owner}")


class Script(Message):
    """Names a script whose text is in the store."""

    name: str
    sha256: Sha256


class Work(Message):
    """What is to be done to a node once it is empty."""

    script: Script | None = None
    reset: bool = False
    """Reset the GPUs that have a fault. If that is not enough, it sets `reboot`."""
    reboot: bool = False
    check: Script | None = None
    script_timeout: float = SCRIPT_TIMEOUT
    reboot_timeout: float = REBOOT_TIMEOUT
    grace: float | None = None
    deadline: float | None = None
    """Both count from the start of the node's drain."""

    @property
    def change(self) -> str:
        """Names what it does to a node. A check and a time limit change nothing there."""
        return f"{self.script.sha256 if self.script else ''}{'+reboot' if self.reboot else ''}"

    def steps(self) -> list[Step]:
        wanted: dict[Step, bool] = {
            "drain": True,
            "script": self.script is not None,
            "reset": self.reset,
            "reboot": self.reboot,
            "check": True,
            "check script": self.check is not None,
            "return": True,
        }
        return [step for step in wanted if wanted[step]]


class OpenScript(Message):
    """A script that a node was allowed to start, and of whose end nothing is known."""

    run: Token
    boot_id: str
    until: float
    """By then the node has stopped it."""


class Turn(Message):
    """The intent of a `MaintainNode`, and what has happened so far."""

    node: str
    owner: Owner
    reason: str
    work: Work
    attempt: Token
    series: str = ""
    """A later turn of the same series goes on where this one has failed."""
    retries: dict[str, int] = Field(default_factory=dict)
    """By series, how often the script has failed on this node. Each turn hands it on to the next."""
    doubted: str = ""
    """The last `script_run` of which the operator was told that the node does not answer."""
    open_script: OpenScript | None = None
    gpus: list[str] = Field(default_factory=list)
    """The UUIDs that the node had before."""
    done: list[Step] = Field(default_factory=list)
    again: bool = False
    """An earlier turn had kept the node out."""
    boot_id: str = ""
    """Of the boot that was told to end."""

    @property
    def ref(self) -> Ref:
        return turn_ref(self.node, self.owner)

    @property
    def script_run(self) -> str:
        """The node runs the script at most once under this name, which a restored store arrives at too."""
        name = f"{self.series or self.attempt}/{self.node}/{self.retries.get(self.series, 0)}"
        return hashlib.sha256(name.encode()).hexdigest()[:16]

    @property
    def touched(self) -> bool:
        """The node may have been changed, so only a check or an operator returns it to service."""
        return self.again or "drain" in self.done

    @property
    def step(self) -> Step | None:
        return next((step for step in self.work.steps() if step not in self.done), None)


class Order(Message):
    """Names one step of one turn. The node does nothing on this alone: it asks the server whether it is due."""

    owner: Owner
    attempt: Token
    step: Step


class TurnStatus(Status):
    """How far a turn has got."""

    order: Order | None = None
    """The step that is due. None once the turn has ended."""
    work: Work = Work()
    gpus: list[str] = Field(default_factory=list)
    waits_for: str = ""
    """What the store has yet to show before the step can end."""
    runs_script: bool = False
    silent: bool = False
    held: bool = False
    """A hold keeps it from going past its drain."""
    removed: bool = False


class StepEnd(Message):
    """How one step of a turn has ended."""

    node: str
    order: Order
    error: str = ""
    script: ScriptFate | None = None
    needs_reboot: bool = False


class PermitRequest(Message):
    """A node asks whether a step is due."""

    order: Order
    boot_id: str = Field(max_length=256)


class Permit(Message):
    """The server's word that a step is due, with all that it takes."""

    run: Token
    attempt: str = ""
    script: str = Field("", repr=False)
    seconds: float = 0.0
    rebooted: bool = False
    """The reboot has happened already."""


class ScriptEnd(Message):
    """How a script ended."""

    outcome: Literal["exited", "timed out", "unknown"]
    status: int = Field(0, ge=-255, le=255)
    """Below 0, the signal that ended it."""
    inherited: bool = False
    """Of an unknown outcome: it was an earlier turn that started the script."""


class ScriptOutput(Message):
    """The end of what a script has printed on the calling node."""

    order: Order
    text: str = Field(max_length=LONGEST_OUTPUT, repr=False)


class ResetEnd(Message):
    """How the reset of a node's sick GPUs went."""

    reboot_because: Sentence = ""


class CheckOrder(Message):
    """What a node must still have."""

    gpus: list[str]


class Checked(Message):
    """What a node's own check has found."""

    problems: list[Sentence] = Field(default_factory=list, max_length=256)
    notes: list[Sentence] = Field(default_factory=list, max_length=16)


READ_TURN: Call[Ref, TurnStatus] = Call("read_turn", "Read which step is due", TurnStatus)
END_STEP: Call[StepEnd, None] = Call("end_step", "Record how the step ended")
RUN_SCRIPT: Call[Order, ScriptEnd] = Call("run_script", "Run the script, once", ScriptEnd)
RESET_GPUS: Call[Order, ResetEnd] = Call("reset_gpus", "Reset the GPUs that have a fault", ResetEnd)
REBOOT: Call[Order, None] = Call("reboot", "Reboot")
CHECK_NODE: Call[CheckOrder, Checked] = Call("check_node", "Check the machine and its GPUs", Checked)
