"""Adding, upgrading and removing nodes, and choosing their engines' builds."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import NODES, Input
from llmgw.proto.actions.maintenance import SomeNodes
from llmgw.proto.base import Message
from llmgw.proto.installs import BuildChosen, BuildRequest
from llmgw.proto.onboarding import Adding, AddRequest, FabricAnswer
from llmgw.proto.slurm import Started
from llmgw.proto.upgrades import UpgradeRequest, UpgradeView
from llmgw.proto.views import Body, IssuedNode, IssueRequest


class OneNode(Body):
    """A request that only names a node."""

    id: str


class RemovedNode(Message):
    """The node that llmgw has forgotten."""

    removed: str


class ChooseBuild(BuildRequest, SomeNodes):
    """The nodes that are to have a build."""


ISSUE_CERTIFICATE = Action(
    "issue_certificate",
    "POST /nodes/issue",
    "admin",
    IssueRequest,
    IssuedNode,
    "Sign a node's request for a certificate.",
    has_dry_run=False,
)
ADD_NODES = Action(
    "add_nodes",
    "POST /nodes/add",
    "admin",
    AddRequest,
    list[Adding],
    "Add machines over ssh.",
    has_dry_run=False,
)
NAME_FABRICS = Action(
    "name_fabrics",
    "POST /nodes/fabrics",
    "admin",
    FabricAnswer,
    FabricAnswer,
    "Name the fabrics that a new node asks about.",
    has_dry_run=False,
)
REMOVE_NODE = Action(
    "remove_node",
    "DELETE /nodes/{id}",
    "admin",
    OneNode,
    RemovedNode,
    "Remove a node that is lost.",
    about="Its certificate is revoked and its reservations are freed. Be sure that it is off.",
    has_dry_run=False,
    dialog=Dialog("/remove-node", "Remove {node}", "Remove", harmful=True),
)
UNINSTALL_NODE = Action(
    "uninstall_node",
    "POST /nodes/uninstall",
    "admin",
    SomeNodes,
    list[Started],
    "Drain nodes, take llmgw off their machines, and remove them.",
    inputs=[NODES],
    per_node=True,
)
CHOOSE_BUILD = Action(
    "choose_build",
    "POST /nodes/engine-build",
    "operator",
    ChooseBuild,
    list[BuildChosen],
    "Choose which build of an engine nodes have.",
    about="A new build is installed beside the old one, and used once it has proved itself. "
    "A failed install is tried again. `none` takes the engine out of use.",
    inputs=[NODES, Input("engine", fixed=True), Input("build", fixed=True)],
    body=BuildRequest,
    per_node=True,
    dialog=Dialog("/engine-build", "Give {engine} the build {build}", "Choose this build"),
)
UPGRADE_NODES = Action(
    "upgrade_nodes",
    "POST /upgrade",
    "admin",
    UpgradeRequest,
    UpgradeView,
    "Roll the server's release over nodes, rack by rack.",
    inputs=[NODES],
)
CANCEL_UPGRADE = Action(
    "cancel_upgrade",
    "POST /upgrade/cancel",
    "admin",
    Body,
    UpgradeView,
    "End the upgrade after the node in hand.",
    has_dry_run=False,
)
