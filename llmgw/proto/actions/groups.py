"""Groups of accounts. A group's name can hold slashes, so it travels in the body."""

from llmgw.proto.actions.action import Action, Dialog
from llmgw.proto.actions.inputs import Input
from llmgw.proto.groups import GroupChange, GroupView, OneGroup

SET_GROUP = Action(
    "set_group",
    "POST /groups",
    "admin",
    GroupChange,
    GroupView,
    "Add a group, or change one.",
    about="The members of a group with a budget may make their own keys.",
    inputs=[
        Input(
            "name",
            "Name",
            "With single sign-on, exactly as the identity provider writes it.",
            argument=True,
            metavar="GROUP",
        ),
        Input(
            "budget", "Token budget", "Such as 500M/month or 2M/day.", "none", half=True, option="--tokens"
        ),
        Input("models", "Models", "With commas between them.", "all", half=True),
    ],
    dialog=Dialog("/add-group", "Add a group", "Add"),
)
REMOVE_GROUP = Action(
    "remove_group",
    "POST /groups/remove",
    "admin",
    OneGroup,
    GroupView,
    "Remove a group.",
    about="Each of its keys moves to another group of its account, or is blocked. Its past usage stays.",
    inputs=[Input("name", hint="The group's name.", fixed=True, argument=True, metavar="GROUP")],
    command="groups remove",
    dialog=Dialog("/remove-group", "Remove the group {name}", "Remove", rehearsed=True, harmful=True),
)
