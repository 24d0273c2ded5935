"""Cordons, drains, labels and holds."""

from collections.abc import Sequence

from llmgw.proto.actions.action import Action, Dialog, NodeNames
from llmgw.proto.actions.inputs import DEADLINE, GRACE, NODES, REASON, Input
from llmgw.proto.maintenance import (
    DrainRequest,
    HoldRequest,
    Labelled,
    LabelRequest,
    Moving,
    Released,
    ReleaseRequest,
)
from llmgw.proto.views import Body, CordonRequest, NodeView
from llmgw.util.errors import BadInput

_TIME = "Such as 2027-03-01T14:00+01:00, or +2h."
_DOMAIN = Input("domain", "Domain", "Such as rack:r1 or pdu:p2.", fixed=True, argument=True, metavar="DOMAIN")


class SomeNodes(Body):
    """A request that only names nodes."""

    nodes: NodeNames


class CordonNodes(CordonRequest, SomeNodes):
    """The nodes to cordon, and why."""


class DrainNodes(DrainRequest, SomeNodes):
    """The nodes to drain together, so that no replica moves from one of them to another."""


class LabelNodes(LabelRequest, SomeNodes):
    """The nodes whose labels change."""


def label_changes(words: Sequence[str]) -> dict[str, object]:
    """`key=value` and `key-` as the fields of a `LabelRequest`."""
    odd = [word for word in words if "=" not in word and not word.endswith("-")]
    if odd or not words:
        raise BadInput(
            f"{''.join(odd[:1])!r} is neither key=value nor key-; write a label such as llmgw.io/rack=r1"
        )
    return {
        "set": dict(word.split("=", 1) for word in words if "=" in word),
        "remove": [word.removesuffix("-") for word in words if "=" not in word],
    }


CORDON = Action(
    "cordon",
    "POST /nodes/cordon",
    "operator",
    CordonNodes,
    list[NodeView],
    "Place nothing new on nodes.",
    about="What runs there stays.",
    inputs=[NODES, REASON],
    body=CordonRequest,
    per_node=True,
    command="cordon",
    dialog=Dialog("/cordon", "Cordon", "Cordon"),
)
UNCORDON = Action(
    "uncordon",
    "POST /nodes/uncordon",
    "operator",
    SomeNodes,
    list[NodeView],
    "End a cordon or a drain.",
    about="Holds and other owners' claims stay.",
    inputs=[NODES],
    per_node=True,
    command="uncordon",
    dialog=Dialog("/uncordon", "Uncordon", "Uncordon", rehearsed=True),
)
DRAIN = Action(
    "drain",
    "POST /nodes/drain",
    "operator",
    DrainNodes,
    list[Moving],
    "Move the replicas off nodes, and keep them empty until they are uncordoned.",
    about="Each replica is replaced elsewhere before it is stopped.",
    inputs=[NODES, REASON, GRACE, DEADLINE],
    body=DrainRequest,
    per_node=True,
    command="drain",
    follows=True,
    dialog=Dialog("/drain", "Drain", "Drain", rehearsed=True),
)
LABEL = Action(
    "label",
    "POST /nodes/labels",
    "operator",
    LabelNodes,
    list[Labelled],
    "Set or remove the labels of nodes.",
    about="The labels llmgw.io/site, room, row, rack and pdu say where a node is.",
    inputs=[NODES],
    body=LabelRequest,
    per_node=True,
    dialog=Dialog("/label", "Label", "Label", rehearsed=True),
)
HOLD = Action(
    "hold",
    "POST /facility/hold",
    "operator",
    HoldRequest,
    Moving,
    "Place nothing new in a domain until it is released.",
    about="With times it is booked, and the answer says which models would not fit elsewhere.",
    inputs=[
        _DOMAIN,
        REASON,
        Input("drain", "Also move its replicas and jobs away"),
        GRACE,
        DEADLINE,
        Input("at", "At", f"When it must be empty. {_TIME}", "now", half=True, metavar="TIME"),
        Input("until", "Until", "When it is released.", "released by hand", half=True, metavar="TIME"),
        Input(
            "zone", "Time zone", "For times that have none.", "Europe/Berlin", metavar="ZONE", option="--tz"
        ),
    ],
    command="facility hold",
    follows=True,
    dialog=Dialog("/hold", "Hold {domain}", "Hold", rehearsed=True),
)
RELEASE = Action(
    "release",
    "POST /facility/release",
    "operator",
    ReleaseRequest,
    Released,
    "End a hold, or cancel one that is booked.",
    about="Other claims on its nodes stay.",
    inputs=[_DOMAIN, REASON],
    command="facility release",
    follows=True,
    dialog=Dialog("/release", "Release {domain}", "Release", rehearsed=True),
)
