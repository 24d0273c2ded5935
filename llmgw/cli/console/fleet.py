"""One look at the cluster, and the rows that the views make of it."""

import time
from dataclasses import dataclass, field
from typing import Literal

from llmgw.cli.console.link import Json, Link

Tone = Literal["", "quiet", "lent", "held", "warn", "bad"]


@dataclass(frozen=True)
class Fleet:
    """The admin API's answers to one round of questions."""

    nodes: list[Json]
    models: list[Json]
    replicas: list[Json]
    domains: list[Json]
    slurm: Json
    schedules: list[Json]
    operations: list[Json]
    problems: list[Json]
    at: float


async def look(link: Link) -> Fleet:
    """All of it or nothing: a list that could not be read must not show as an empty one."""
    at = time.time()
    paths = ("nodes", "models", "replicas", "facility", "slurm", "slurm/schedules", "operations")
    nodes, models, replicas, domains, slurm, schedules, operations = [await link.get(path) for path in paths]
    problems = await link.get("status")
    return Fleet(nodes, models, replicas, domains, slurm, schedules, operations, problems, at)


@dataclass(frozen=True)
class Row:
    """One line of a view, and what its details say. Its strings are raw: whatever draws them sanitizes them."""

    kind: Literal["node", "model", "replica", "domain", "member", "machine", "schedule", "operation"]
    name: str
    cells: list[object]
    about: list[str]
    item: Json = field(repr=False)
    tone: Tone = ""
    in_trouble: bool = False
    """The server's list of what needs attention names it."""

    @property
    def key(self) -> tuple[str, str]:
        return self.kind, self.name
