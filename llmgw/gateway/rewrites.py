"""Changes a request that a backend has refused, where the client's wish can be met in another form."""

import re

from llmgw.gateway import system_messages
from llmgw.gateway.apis import CHAT, Api
from llmgw.gateway.body import Body

MOST = 3
"""For one request."""
_ABOUT_ROLES = re.compile(rb"system|developer|\brole", re.IGNORECASE)


def after_refusal(api: Api, body: Body, refusal: bytes) -> Body | None:
    if api is CHAT and _ABOUT_ROLES.search(refusal):
        fitted = system_messages.with_none_late(body)
        return None if fitted is body else fitted
    return None
