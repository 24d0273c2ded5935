"""The routes of every dialog."""

from llmgw.api.dashboard.dialogs import access, fleet, groups, models
from llmgw.api.dashboard.forms import Offer, add_routes
from llmgw.api.dashboard.pages import page_router
from llmgw.proto.actions.catalog import ACTIONS

_AS_DECLARED = [Offer(action) for action in ACTIONS if action.dialog]
_BY_PATH = {
    offer.dialog.path: offer
    for offer in (*_AS_DECLARED, *fleet.OFFERS, *models.OFFERS, *access.OFFERS, *groups.OFFERS)
}

router = page_router()
for offer in _BY_PATH.values():
    add_routes(router, offer)
