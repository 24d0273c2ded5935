"""The server's half of the proof that it can reach a new node's runners."""

import asyncio
import os
from contextlib import closing

from llmgw.proto.address import Address
from llmgw.proto.onboarding import DIAL_SECONDS, Listening


async def failures(listening: Listening, greeting: str) -> list[str]:
    """Each place that did not give the greeting, with the cause."""
    places = [Address(listening.host, port) for port in listening.ports]
    causes = await asyncio.gather(*(_why_unreachable(place, greeting.encode()) for place in places))
    return [f"{place} ({cause})" for place, cause in zip(places, causes, strict=True) if cause]


async def _why_unreachable(place: Address, greeting: bytes) -> str | None:
    try:
        async with asyncio.timeout(DIAL_SECONDS):
            reader, writer = await asyncio.open_connection(*place)
            with closing(writer):
                heard = await reader.readexactly(len(greeting))
    except TimeoutError:
        return f"no answer in {DIAL_SECONDS:g} s"
    except asyncio.IncompleteReadError:
        heard = b""
    except OSError as error:
        # asyncio replaces the cause with "Connect call failed". A failed look-up has a negative number.
        return os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
    return None if heard == greeting else "something else answers there"
