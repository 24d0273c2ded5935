"""Checks endpoints while no request comes, so that a model's status can say whether they answer."""

import asyncio
import time

from llmgw.gateway.backends import Backend
from llmgw.gateway.table import Table
from llmgw.relay.errors import Unreachable, UpstreamError

EVERY = 5.0
TIMEOUT = 10.0
PROVEN_FOR = 60.0
"""For this long, an answered request outweighs whatever the endpoint's list of models says."""


def endpoints_down(table: Table) -> dict[str, dict[str, str]]:
    """Why each endpoint does not answer, by model and by URL."""
    down: dict[str, dict[str, str]] = {}
    if any(backend.trouble and not backend.is_replica for backend in table.backends):
        for model in table.models.values():
            for backend in model.backends:
                if not backend.is_replica and (why := backend.trouble):
                    down.setdefault(model.name, {})[backend.url] = why
    return down


async def check(backend: Backend) -> str:
    """Asks for the list of models, which costs nothing. Gives what is wrong, or nothing.

    A server need not have that list, or let its key read it, so most refusals count as answers.
    """
    if time.monotonic() - backend.served_at < EVERY:
        return ""
    try:
        async with asyncio.timeout(TIMEOUT):
            with await backend.checks.request(b"GET", backend.base + b"/models") as response:
                start = await response.read_up_to(2**14)
    except Unreachable as error:
        return str(error)
    except UpstreamError as error:
        problem = str(error)
    except TimeoutError:
        problem = f"it did not answer within {TIMEOUT:g} s"
    else:
        if response.status == 401:
            problem = "it answered 401; check the model's `api_key`"
        elif response.status == 500 or response.status > 501:
            problem = f"it answered {response.status}"
        elif response.status == 200 and start.lstrip()[:1] == b"<":
            problem = "it answered with a web page; check its URL"
        else:
            problem = ""
    return "" if time.monotonic() - backend.served_at < PROVEN_FOR else problem
