"""Remembers which backend last saw each prefix of a prompt. It keeps checksums, never text."""

from llmgw.gateway.body import Body
from llmgw.gateway.scan import checksum
from llmgw.gateway.shared import PREFIXES

SHORTEST = 128
"""Bytes. Less than this is computed again faster than a busier replica answers."""
LONGEST = 256 * 1024
_BLOCK = 256
_EXACT_CUTS = 32
_BRACE = ord("}")
_QUOTE = ord('"')
_TAG = (1 << 29) - 1
_LARGEST_NOTE = 2 * _TAG + 1
"""A note is a backend's tag, and a bit for the end of a prompt. A cell holds the XOR of a checksum and its note."""
_PLACE = PREFIXES - 1

Chain = list[tuple[int, int]]
"""For each cut, the checksum and the length of all that comes before it. The longest is first."""


def chain_of(body: Body, seed: int, owner: int = 0) -> Chain:
    """Cuts where a message may end, and within long ones. A cut depends only on what comes before it.

    Requests of one `owner` with the same `prompt_cache_key` count as one conversation, however they begin.
    """
    text, preamble = body.prompt(LONGEST)
    chain: Chain = []
    so_far, at, size = seed, 0, len(text)
    stop = preamble if 0 < preamble <= size else text.find(_BRACE) + 1
    while True:
        limit = stop or size
        while (end := at + _BLOCK + (at >> 1)) < limit:
            so_far = checksum(text[at:end], so_far)
            chain.append((so_far, end))
            at = end
        if not stop:
            break
        so_far = checksum(text[at:stop], so_far)
        chain.append((so_far, stop))
        # Only the bracket that closes the list of messages is left.
        if (at := stop) == size - 1:
            break
        # Later cuts keep a growing distance, or a prompt full of braces would make thousands.
        stop = text.find(_BRACE, at if len(chain) < _EXACT_CUTS else at + (at >> 4)) + 1
    if len(named := body.asked.prompt_cache_key) > 2 and memoryview(named)[0] == _QUOTE:
        chain.append((checksum(bytes(named), seed ^ owner), LONGEST))
    chain.reverse()
    return chain


def tag_of(backend_hash: int) -> int:
    return backend_hash & _TAG


def recall(cells: memoryview, chain: Chain) -> tuple[int | None, bool]:
    """The tag of the backend with the longest prefix, and whether that was the whole of an earlier prompt."""
    for prefix, length in chain:
        if (note := cells[prefix & _PLACE] ^ prefix) <= _LARGEST_NOTE:
            tag, whole = divmod(note, 2)
            if length >= SHORTEST or (whole and chain[0][1] >= SHORTEST):
                return tag, bool(whole)
    return None, False


def remember(cells: memoryview, chain: Chain, tag: int) -> None:
    """It stops at what is known already."""
    within = tag * 2
    note = within + 1
    for prefix, _ in chain:
        place, cell = prefix & _PLACE, prefix ^ note
        if cells[place] == cell:
            return
        cells[place], note = cell, within
