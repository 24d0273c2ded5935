"""Cancelling an operation, freeing the cache, and confirming a restore."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.cache import Pruned, PruneRequest, RemoveRequest
from llmgw.proto.restore import VALID_AGAIN, ConfirmRequest, RestoreView
from llmgw.proto.views import Cancelled, CancelRequest

CANCEL_OPERATION = Action(
    "cancel_operation",
    "POST /operations/cancel",
    "operator",
    CancelRequest,
    Cancelled,
    "Cancel an operation.",
    about="A hold is released, a drain is uncordoned, a lend is taken back, and a replica stops. "
    "An upgrade and the adding of a node need an admin.",
    inputs=[
        Input(
            "id", hint="As `llmgw ctl operations` lists it.", fixed=True, argument=True, metavar="OPERATION"
        )
    ],
    command="cancel",
    dialog=Dialog("/cancel", "Cancel {id}", "Cancel the operation"),
)
PRUNE_CACHE = Action(
    "prune_cache",
    "POST /cache/prune",
    "operator",
    PruneRequest,
    Pruned,
    "Remove from the server's cache what no model or rollback needs.",
    about="An only copy stays.",
    command="cache prune",
)
REMOVE_FROM_CACHE = Action(
    "remove_from_cache",
    "POST /cache/remove",
    "admin",
    RemoveRequest,
    Pruned,
    "Remove cache entries that nothing needs, for good if they are only copies.",
    inputs=[Input("ids", hint="As `llmgw ctl cache list` shows them.", argument=True, metavar="ID...")],
    command="cache remove",
)
CONFIRM_RESTORE = Action(
    "confirm_restore",
    "POST /restore/confirm",
    "admin",
    ConfirmRequest,
    RestoreView,
    "Let a restored store take over the nodes that differ from it.",
    about=f"{VALID_AGAIN}.",
    dialog=Dialog("/confirm-restore", "Confirm the restore", "Confirm", rehearsed=True),
)
