"""What the admin routes are given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

from fastapi import Depends, Request
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import Client

from llmgw.control.cluster import Cluster

if TYPE_CHECKING:
    from llmgw.control.sso.service import SingleSignOn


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

    @cached_property
    def sso(self) -> "SingleSignOn | None":
        if self.cluster.config.sso is None:
            return None
        # Only a server that has an issuer pays for loading Authlib.
        from llmgw.control.sso.service import SingleSignOn

        return SingleSignOn(self.cluster, self.cluster.config.sso)


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


async def _cluster(request: Request) -> Cluster:
    return (await _backend(request)).cluster


TheBackend = Annotated[Backend, Depends(_backend)]
TheCluster = Annotated[Cluster, Depends(_cluster)]
