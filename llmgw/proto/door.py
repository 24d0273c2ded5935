"""The door's own gRPC methods. Bodies are the JSON of these models, but for `Fetch`'s replies."""

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.names import ReplicaId, Sha256
from llmgw.proto.weights import Weights

SERVICE = "llmgw.Door"
REPORT = f"/{SERVICE}/Report"
"""Nodes: a stream of `NodeReport`, each answered with `Orders` if those have changed, else with nothing."""
ROUTES = f"/{SERVICE}/Routes"
"""Gateways: an empty request, then a `RouteTable` now and at each change."""
REVISION = f"/{SERVICE}/Revision"
"""Gateways: an empty request, then the `revision` of a table that holds all that is stored by now."""
TRAFFIC = f"/{SERVICE}/Traffic"
"""Gateways: a `TrafficReport`, then an empty reply once it is stored."""
FETCH = f"/{SERVICE}/Fetch"
"""Nodes and servers: a `FetchRequest`, then the file's bytes."""
HOLDS = f"/{SERVICE}/Holds"
"""Servers: a `FetchRequest`, then the size of the file in this server's cache."""
NOTE = f"/{SERVICE}/Note"
"""Servers: a `NoteRequest`, then that note of this server's cache."""
PREPARE = f"/{SERVICE}/Prepare"
"""Servers: a `PrepareRequest`, then an empty reply once those weights are in its cache, or why they are not."""
RENEW = f"/{SERVICE}/Renew"
"""Anyone: an empty request, then `Certificates` for the key that the caller connected with."""
SLURM = f"/{SERVICE}/Slurm"
"""Nodes: an empty request, then their own `SlurmOrders`, or `NO_ORDERS`."""
NO_ORDERS = b"null"
ENV = f"/{SERVICE}/Env"
"""Nodes: the id of a replica that is placed on them, then its model's `env` as a JSON object."""
KEEP_LOG = f"/{SERVICE}/KeepLog"
"""Nodes: a `FailedLog`, then an empty reply once it is stored."""
LONGEST_LOG = 2**20

MAX_MESSAGE = 16 * 2**20


class Orders(Message):
    """What a node needs to know to choose which weights to keep, and which server to turn to."""

    models: frozenset[str]
    away: bool
    """It has a claim."""
    servers: list[str] = Field(default_factory=list)
    """Those that it may also try. Empty on SQLite."""


class FetchRequest(Message):
    sha256: Sha256
    offset: int = Field(0, ge=0)


class NoteRequest(Message):
    kind: str = Field(pattern=r"^[a-z]{1,32}$")
    key: str = Field(pattern=r"^[a-z0-9-]{1,128}$")


class PrepareRequest(Message):
    weights: Weights
    engine: str


class FailedLog(Message):
    """The log of a failed replica on the calling node. It holds prompts, so it does not travel through Temporal."""

    replica: ReplicaId
    text: str = Field(max_length=LONGEST_LOG)


class Certificates(Message):
    authority: str
    certificate: str
    renewal: str
    """A long-lived certificate for the same key, good for nothing but `Renew`."""
