"""What the admin routes are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client

from llmgw.control.cluster import Cluster


@dataclass
class Backend:
    """The parts of the server that the admin routes use."""

    cluster: Cluster
    temporal_ui_socket: str
    temporal: Client | None = None
    """None until Temporal has started. Commands need only the store."""
    described: dict[tuple[str, str], Sequence[PendingActivityInfo]] = field(default_factory=dict)
    """What Temporal said of each operation's step in the second `described_in`."""
    described_in: int = 0


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _cluster(request: Request) -> Cluster:
    return (await _backend(request)).cluster


async def _author(request: Request) -> str:
    author: str = request.state.caller.login
    return author


TheBackend = Annotated[Backend, Depends(_backend)]
TheCluster = Annotated[Cluster, Depends(_cluster)]
Author = Annotated[str, Depends(_author)]
