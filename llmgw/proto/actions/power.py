"""Setting a domain's power budget."""

from typing import Annotated

from pydantic import BeforeValidator

from llmgw.proto.actions.action import Action
from llmgw.proto.actions.inputs import Input
from llmgw.proto.facility import Domain
from llmgw.proto.units import Power
from llmgw.proto.views import Body


class PowerBudget(Body):
    """A domain, and the most that it may draw."""

    domain: Domain
    power: Annotated[Power | None, BeforeValidator(lambda given: None if given == "none" else given)]
    """None removes the budget."""


SET_POWER_BUDGET = Action(
    "set_power_budget",
    "POST /facility/budget",
    "admin",
    PowerBudget,
    PowerBudget,
    "Set or remove a domain's power budget.",
    about="It holds at once. A domain over its budget gets no new replica, but nothing in it is stopped.",
    inputs=[
        Input("domain", "Domain", "Such as rack:r1 or pdu:p2.", argument=True, metavar="DOMAIN"),
        Input("power", "Power", "Such as 20kW, or none.", argument=True, metavar="POWER"),
    ],
    command="facility budget",
)
