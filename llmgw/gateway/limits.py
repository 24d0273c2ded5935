"""The gateway's limits. Times are in seconds."""

import resource
from dataclasses import dataclass
from typing import Self

from llmgw.config.gateway import GatewaySettings
from llmgw.relay.bounds import Bounds

_DEFAULT = GatewaySettings()


@dataclass(frozen=True)
class Limits:
    """The sizes and timeouts that the gateway holds clients and backends to."""

    body: int = _DEFAULT.max_body
    all_bodies: int = 512 * 2**20
    """Of one worker's open requests. One key gets at most half. It is raised to hold four of the largest."""
    head: int = 64 * 1024
    client_silence: float = _DEFAULT.client_timeout
    """For a request's whole head, and for each piece of its body."""
    keep_alive: float = 75.0
    """Between requests. Longer than the 60 s for which load balancers keep a connection."""
    stalled_client: float = 300.0
    """How long a client may leave its answer unread, and so hold a slot of an engine."""
    stalled_in_the_way: float = 5.0
    """The same while another key waits for the model. All the pauses of one answer count together."""
    newer_table: float = 3.0
    """How long an unknown key or model waits for a server that is slow to say whether it is new."""
    any_backend: float = 5.0
    """How long a request that every backend has refused waits for one that takes it."""
    cache_sample: float = 5.0
    """How often a busy model's engines are asked how full their caches are."""
    connect: float = _DEFAULT.connect_timeout
    first_token: float = _DEFAULT.first_token_timeout
    idle: float = _DEFAULT.idle_timeout
    finish_streams: float = _DEFAULT.finish_streams
    """After SIGTERM."""
    cors_origins: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: GatewaySettings) -> Self:
        return cls(
            body=settings.max_body,
            client_silence=settings.client_timeout,
            connect=settings.connect_timeout,
            first_token=settings.first_token_timeout,
            idle=settings.idle_timeout,
            finish_streams=settings.finish_streams,
            cors_origins=tuple(settings.cors_origins),
        )

    def bounds(self) -> Bounds:
        shortest = min(self.client_silence, self.first_token, self.idle, self.stalled_client)
        all_bodies = max(self.all_bodies, 4 * self.body)
        # A request takes two descriptors, so one key then gets at most half of them.
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        return Bounds(
            each_request=max(8 * 1024, 2 * all_bodies // descriptors),
            head=self.head,
            body=self.body,
            all_bodies=all_bodies,
            silence=self.client_silence,
            keep_alive=self.keep_alive,
            stalled=self.stalled_client,
            tick=min(max(shortest / 5, 0.02), 1.0),
        )
