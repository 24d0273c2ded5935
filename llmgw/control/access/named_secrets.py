"""Reads what names a key or a token to revoke. It may be the secret itself, so no message repeats it."""

import re
from typing import NamedTuple

from llmgw.security.tokens import digest
from llmgw.util.errors import BadInput

LISTED = 4
"""How many of a secret's random characters a listing shows."""
RANDOM = 43
"""How many it has."""

_REVOKED_BY = {
    "sk-llmgw-": "that is an API key; use `llmgw ctl keys revoke`",
    "llmgw-pat-": "that is a personal token; use `llmgw ctl tokens revoke`",
}
_SECRET = re.compile(r"(?:sk-llmgw-|llmgw-pat-)[\w-]+", re.ASCII)
_SECRET_LIKE = re.compile(r"(?:sk-llmgw-|llmgw-pat-)[\w-]{5}|[\w-]{24}", re.ASCII)


class Lookup(NamedTuple):
    """Exactly one of the two is set."""

    sha256: str | None = None
    prefix: str | None = None


def lookup(text: str, kind: str) -> Lookup | None:
    """How to find the secret that `text` holds or begins. `kind` is what all such secrets start with."""
    # It may have been pasted with its header, its quotes, or the dots of a listing.
    found = set(re.findall(rf"{re.escape(kind)}([\w-]*)", text, re.ASCII))
    if not found:
        for other, advice in _REVOKED_BY.items():
            if other in text:
                raise BadInput(advice)
        return None
    if len(set(_SECRET.findall(text))) > 1:
        raise BadInput("that text holds several keys or tokens, so none is revoked; give one at a time")
    random = max(found, key=len)
    if len(random) >= RANDOM:
        # Never by its prefix, which another secret may share.
        return Lookup(sha256=digest(kind + random))
    if len(random) < LISTED:
        raise BadInput(
            f"that prefix is too short; give the {len(kind) + LISTED} characters that `list` shows"
        )
    return Lookup(prefix=kind + random[:LISTED])


def quoted(text: str) -> str:
    """`text` for an error message, unless it could be a secret."""
    return "with that name, prefix or value" if _SECRET_LIKE.search(text) else repr(text[:80])
