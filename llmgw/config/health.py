"""The `health` section of server.yaml."""

from pydantic import Field

from llmgw.proto.base import Settings
from llmgw.proto.units import Duration


class HealthSettings(Settings):
    """Whether the server repairs nodes whose GPUs have a fault, and within which limits."""

    repair: bool = False
    """Drains such a node, resets the GPU or reboots, checks the node and returns it."""
    at_once: int = Field(1, ge=1)
    """How many nodes repairs may have out of service. A node whose repair has failed counts until it is returned."""
    per_day: int = Field(2, ge=1, le=24)
    """How often one node is repaired in 24 hours."""
    many_nodes: int = Field(3, ge=2)
    """If faults begin on this many nodes within 10 minutes, they are only reported."""
    delay: Duration = 120.0
    """How long a fault must have lasted before its repair begins, so that one of many nodes is known as such."""
