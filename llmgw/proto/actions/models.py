"""Deploying, scaling, rolling back and deleting models."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.views import ApplyRequest, Body, ModelChange, RollbackRequest, ScaleRequest

_MODEL = Input("model", "Model", "The model's name.", fixed=True, argument=True, metavar="MODEL")
CONSENT = Input(
    "may_interrupt",
    "Stop a model's only replica, or go below keep_serving, if its new version fits nowhere else",
    option="--yes",
)
NEEDS_CONSENT = {428: "It would interrupt service. Send it again with `may_interrupt` to agree."}


class DeleteModel(Body):
    """The model to delete."""

    model: str


APPLY = Action(
    "apply",
    "POST /apply",
    "operator",
    ApplyRequest,
    list[ModelChange],
    "Create or change models.",
    about="Only an admin may set `args`, `env`, `trust_remote_code`, `endpoints`, or a `file:` or `shared:` source.",
    inputs=[Input("stage", "Also copy the weights to every node that could run it"), CONSENT],
    dialog=Dialog("/apply", "Apply models.yaml", "Apply", rehearsed=True),
    errors=NEEDS_CONSENT,
)
SCALE = Action(
    "scale",
    "POST /scale",
    "operator",
    ScaleRequest,
    ModelChange,
    "Set the number of a model's replicas.",
    inputs=[_MODEL, Input("replicas", "Replicas", argument=True, metavar="N")],
    command="scale",
    follows=True,
    dialog=Dialog("/scale", "Scale {model}", "Scale", rehearsed=True),
)
ROLLBACK = Action(
    "rollback",
    "POST /rollback",
    "operator",
    RollbackRequest,
    ModelChange,
    "Return a model to the last other version that served.",
    inputs=[_MODEL, CONSENT],
    command="rollback",
    follows=True,
    dialog=Dialog("/rollback", "Roll {model} back", "Roll back", rehearsed=True),
    errors=NEEDS_CONSENT,
)
DELETE_MODEL = Action(
    "delete_model",
    "DELETE /models/{model:path}",
    "operator",
    DeleteModel,
    ModelChange,
    "Stop serving a model.",
    about="Open requests finish first. Then its replicas stop, and clients lose it.",
    inputs=[_MODEL],
    command="delete",
    follows=True,
    dialog=Dialog("/delete-model", "Delete {model}", "Delete", harmful=True),
)
