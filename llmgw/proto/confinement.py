"""The part of a runner's spec that `runner/confine.py` reads. Like that file, it needs only the standard library."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Confinement:
    """The user that the engine runs as, and what it must reach even under a folder that is closed to them."""

    user: str
    uid: int
    gid: int
    groups: list[int]
    programs: list[str]
    """Folders and files that it may need. Those that are themselves closed to the user are left out."""
    weights: list[str]
    writable: list[str]
