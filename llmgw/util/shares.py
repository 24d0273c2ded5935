"""Dividing a whole number with nothing left over."""

from collections.abc import Sequence
from itertools import accumulate, pairwise


def split(total: int, weights: Sequence[float]) -> list[int]:
    """In proportion to `weights`, each part within one of its due. With no weight at all, the parts are zero."""
    marks = [0.0, *accumulate(weights)]
    if not marks[-1]:
        return [0] * len(weights)
    # Rounding the running total, and not each part, is what makes the parts add up.
    return [high - low for low, high in pairwise(round(total * (mark / marks[-1])) for mark in marks)]
