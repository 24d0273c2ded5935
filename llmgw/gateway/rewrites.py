"""Changes a request that a backend has refused, where the client's wish can be met in another form."""

from llmgw.gateway import system_messages
from llmgw.gateway.apis import CHAT, COMPLETIONS, MESSAGES, Api
from llmgw.gateway.body import Body
from llmgw.gateway.refusals import ABOUT_THE_REQUEST, lowered_limit

MOST = 3
"""For one request."""
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_BUDGET = "thinking_budget_tokens"


def after_refusal(api: Api, body: Body, status: int, refusal: bytes) -> Body | None:
    """The request in a form that the backend may take, if there is one."""
    if status not in ABOUT_THE_REQUEST:
        return None
    if api.generates and (room := lowered_limit(refusal, api in (COMPLETIONS, MESSAGES))) is not None:
        return _with_limit(body, room)
    if b"reasoning_config is not configured" in refusal and _BUDGET in body.fields():
        # vLLM takes none for a model that does not reason.
        return body.without(_BUDGET)
    if api is CHAT and system_messages.is_about_roles(refusal):
        fitted = system_messages.with_none_late(body)
        return None if fitted is body else fitted
    return None


def _with_limit(body: Body, room: int) -> Body | None:
    """A `room` of 0 is not known. With no limit, a chat or a response takes all that there is."""
    given = [name for name in _LIMITS if getattr(body.asked, name)]
    if not given:
        return None
    return body.with_fields(dict.fromkeys(given, room or None))
