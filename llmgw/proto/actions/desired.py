"""Applying a cluster file."""

from llmgw.proto.actions.action import Action
from llmgw.proto.actions.models import NEEDS_CONSENT
from llmgw.proto.desired import ApplyFile, Edit
from llmgw.proto.views import ModelChange

APPLY_FILE = Action(
    "apply_file",
    "POST /desired-state",
    "operator",
    ApplyFile,
    list[ModelChange | Edit],
    "Make the cluster as a cluster file says, in one transaction.",
    about="Each change needs the role that its own route needs.",
    errors=NEEDS_CONSENT,
)
