"""Slurm's releases, and which of them work together."""

import re

Release = tuple[int, int]
"""Year and month, such as (22, 5). The third number of a version never matters to compatibility."""


def release(version: str) -> Release | None:
    found = re.match(r"(\d\d)\.(\d\d?)(?!\d)", version)
    return (int(found[1]), int(found[2])) if found else None


def at_least(version: str, wanted: Release) -> bool:
    return (release(version) or (0, 0)) >= wanted


def _previous(of: Release) -> Release:
    """Releases came every nine months up to 23.11, and every six since."""
    year, month = divmod(of[0] * 12 + of[1] - 1 - (6 if of > (23, 11) else 9), 12)
    return year, month + 1


def oldest_for(controller: Release) -> Release:
    """A controller speaks the protocols of the two releases before it, and from 24.11 of three."""
    oldest = _previous(_previous(controller))
    return _previous(oldest) if controller >= (24, 11) else oldest


def _name(of: Release) -> str:
    return f"{of[0]}.{of[1]:02}"


def mismatch(version: str, controller_version: str) -> str | None:
    """Why a machine with this Slurm cannot talk to the controller, and the fix. An odd version is let through."""
    own, newest = release(version), release(controller_version)
    if own is None or newest is None or oldest_for(newest) <= own <= newest:
        return None
    upgrade = "the controller's Slurm" if own > newest else "its operating system"
    return (
        f"it has Slurm {version} and the controller has {controller_version}, which works only with "
        f"{_name(oldest_for(newest))} to {_name(newest)}; install one of those there, or upgrade {upgrade}"
    )
