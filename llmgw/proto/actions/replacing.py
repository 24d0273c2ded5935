"""Restarting replicas, and spreading them again."""

from pydantic import Field

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.base import Message
from llmgw.proto.insight import Move
from llmgw.proto.views import Body


class RestartRequest(Body):
    """The model or the one replica to restart."""

    name: str = Field(max_length=200)
    may_interrupt: bool = False


class Replacements(Message):
    """What a restart or a rebalancing has set going, or would."""

    operation: str | None
    """None for a dry run."""
    moves: list[Move]


RESTART = Action(
    "restart",
    "POST /restart",
    "operator",
    RestartRequest,
    Replacements,
    "Replace one replica, or all of a model's, one at a time.",
    about="Each is stopped once its replacement serves and its requests have ended.",
    inputs=[
        Input(
            "name",
            hint="A model's name, or a replica's id.",
            fixed=True,
            argument=True,
            metavar="MODEL|REPLICA",
        ),
        Input("may_interrupt", "Stop a replica first if there is no room beside it", option="--yes"),
    ],
    command="restart",
    follows=True,
    dialog=Dialog("/restart", "Restart {name}", "Restart", rehearsed=True),
    errors={
        428: "There is no room for a replacement. Send it again with `may_interrupt` to stop a replica first."
    },
)
REBALANCE = Action(
    "rebalance",
    "POST /rebalance",
    "operator",
    Body,
    Replacements,
    "Spread each model's replicas over racks, feeds and nodes again.",
    about="Each is stopped once its replacement serves and its requests have ended.",
    command="rebalance",
    follows=True,
    dialog=Dialog("/rebalance", "Rebalance", "Rebalance", rehearsed=True),
)
