"""One look at the cluster, and the rows that the views make of it."""

import time
from dataclasses import dataclass, field
from typing import Literal

from llmgw.cli.console.link import Json, Link

Tone = Literal["", "quiet", "lent", "held", "warn", "bad"]


@dataclass(frozen=True)
class Fleet:
    nodes: list[Json]
    models: list[Json]
    replicas: list[Json]
    domains: list[Json]
    slurm: Json
    schedules: list[Json]
    operations: list[Json]
    restore: Json
    load: Json
    at: float


async def look(link: Link) -> Fleet:
    """All of it or nothing: a list that could not be read must not show as an empty one."""
    at = time.time()
    paths = ("nodes", "models", "replicas", "facility", "slurm", "slurm/schedules", "operations")
    nodes, models, replicas, domains, slurm, schedules, operations = [await link.get(path) for path in paths]
    restore, load = await link.get("restore"), await link.get("load")
    return Fleet(nodes, models, replicas, domains, slurm, schedules, operations, restore, load, at)


@dataclass(frozen=True)
class Row:
    """Its strings are raw. Whatever draws them makes them harmless."""

    kind: Literal["node", "model", "replica", "domain", "member", "machine", "schedule", "operation"]
    name: str
    cells: list[object]
    about: list[str]
    item: Json = field(repr=False)
    tone: Tone = ""
    trouble: str = ""
    """A few words on what is wrong. Rows with the same words are told as one problem."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
