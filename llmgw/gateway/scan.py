"""Passes over a prompt with the CPU's vector instructions, about twenty times as fast as `bytes` and `zlib` do."""

from collections.abc import Callable

import stringzilla

contains: Callable[[bytes, bytes], bool] = stringzilla.contains
find: Callable[[bytes, bytes, int], int] = stringzilla.find
"""From a given place on. It gives -1 if there is none."""
checksum: Callable[[bytes, int], int] = stringzilla.hash
"""Of some bytes and a seed, which may be the checksum of what came before. Both have 64 bits."""

NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'[]{}"')
"""Deleting these from JSON leaves only its brackets and quotes."""


def weigh(text: bytes, weights: bytes) -> int:
    """The sum of its bytes' weights. `weights` has one for each of the 256."""
    total: int = stringzilla.bytesum(stringzilla.translate(text, weights))
    return total
