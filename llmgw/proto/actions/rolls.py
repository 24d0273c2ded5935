"""Rolling a script or a reboot over nodes."""

from llmgw.proto.actions.action import Action
from llmgw.proto.actions.inputs import NODES, Input
from llmgw.proto.rolls import RollRequest, RollView
from llmgw.proto.views import Body

_FLAGS = (
    "domain",
    "run",
    "check",
    "max_unavailable",
    "script_timeout",
    "reboot_timeout",
    "grace",
    "deadline",
)

ROLL_NODES = Action(
    "roll_nodes",
    "POST /roll",
    "admin",
    RollRequest,
    RollView,
    "Drain nodes rack by rack, run a script on them as root, reboot them, check them and return them.",
    inputs=[NODES, Input("exclude", kind="nodes"), *map(Input, _FLAGS)],
)
CANCEL_ROLL = Action(
    "cancel_roll",
    "POST /roll/cancel",
    "admin",
    Body,
    RollView,
    "End the roll after the nodes that it has begun to change.",
    has_dry_run=False,
)
