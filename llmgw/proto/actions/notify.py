"""Trying the notifications."""

from llmgw.proto.actions.action import Action
from llmgw.proto.notify import Delivery
from llmgw.proto.views import Body

SEND_SAMPLE = Action(
    "send_sample_notification",
    "POST /notify/test",
    "operator",
    Body,
    list[Delivery],
    "Send a sample notification to each receiver.",
    about="It exits with 1 if one does not take it.",
    has_dry_run=False,
    command="notify test",
)
