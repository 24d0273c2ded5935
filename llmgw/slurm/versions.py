"""Slurm's releases, and which of them work together."""

import re

Release = tuple[int, int]
"""Year and month, such as (22, 5). The third number of a version never matters to compatibility."""


def release(version: str) -> Release | None:
    found = re.match(r"(\d\d)\.(\d\d?)(?!\d)", version)
    return (int(found[1]), int(found[2])) if found else None


def at_least(version: str, wanted: Release) -> bool:
    return (release(version) or (0, 0)) >= wanted
