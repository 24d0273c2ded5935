"""Remembers which backend last saw each prefix of a prompt. It keeps checksums, never text."""

from zlib import crc32

from llmgw.gateway.body import Body
from llmgw.gateway.shared import PREFIXES

SHORTEST = 128
"""Bytes. Less than this is computed again faster than a busier replica answers."""
LONGEST = 256 * 1024
_BLOCK = 256
_EXACT_CUTS = 32
_BRACE = ord("}")
_QUOTE = ord('"')
_TAG = (1 << 29) - 1
_PLACE = 2 * PREFIXES - 2
"""An entry is two cells: a checksum, and then a tag with a bit for the end of a prompt."""

Chain = list[tuple[int, int]]
"""For each cut, the checksum and the length of all that comes before it. The longest is first."""


def chain_of(body: Body, seed: int) -> Chain:
    """Cuts where a message may end, and within long ones. A cut depends only on what comes before it."""
    text, preamble = body.prompt(LONGEST)
    chain: Chain = []
    checksum, at, size = seed & 0xFFFFFFFF, 0, len(text)
    while True:
        if at < preamble <= size:
            stop = preamble
        else:
            # Later cuts keep a growing distance, or a prompt full of braces would make thousands.
            stop = text.find(_BRACE, at if len(chain) < _EXACT_CUTS else at + (at >> 4)) + 1
        limit = stop or size
        while (end := at + _BLOCK + (at >> 1)) < limit:
            checksum = crc32(text[at:end], checksum)
            chain.append((checksum, end))
            at = end
        if not stop:
            chain.reverse()
            return chain
        checksum = crc32(text[at:stop], checksum)
        chain.append((checksum, stop))
        at = stop


def chain_with_key(body: Body, seed: int, owner: int) -> Chain:
    """Requests of one `owner` with the same `prompt_cache_key` count as one conversation, however they begin."""
    chain, named = chain_of(body, seed), body.asked.prompt_cache_key
    if len(named) > 2 and memoryview(named)[0] == _QUOTE:
        chain.insert(0, (crc32(named, (seed ^ owner) & 0xFFFFFFFF), LONGEST))
    return chain


def tag_of(backend_hash: int) -> int:
    return backend_hash & _TAG


def recall(cells: memoryview, chain: Chain) -> tuple[int | None, bool]:
    """The tag of the backend with the longest prefix, and whether that was the whole of an earlier prompt."""
    for checksum, length in chain:
        if cells[checksum & _PLACE] == checksum:
            tag, whole = divmod(cells[(checksum & _PLACE) + 1], 2)
            if length >= SHORTEST or (whole and chain[0][1] >= SHORTEST):
                return tag, bool(whole)
    return None, False


def remember(cells: memoryview, chain: Chain, tag: int) -> None:
    """It stops at what is known already."""
    within = tag * 2
    ending = within + 1
    for checksum, _ in chain:
        place = checksum & _PLACE
        if cells[place] == checksum and cells[place + 1] == ending:
            return
        cells[place] = checksum
        cells[place + 1] = ending
        ending = within
