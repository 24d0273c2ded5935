"""The agent API's own gRPC methods. Bodies are the JSON of these models, but for `Fetch`'s replies."""

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.proto.names import ReplicaId, Sha256
from llmgw.proto.reports import REPORT_EVERY
from llmgw.proto.weights import Weights

SERVICE = "llmgw.Door"
"""Nodes and gateways of every release dial it by this name."""
REPORT = f"/{SERVICE}/Report"
"""Nodes: a stream of `NodeReport`, each answered with `DesiredState` if that has changed, else with nothing."""
ROUTES = f"/{SERVICE}/Routes"
"""Gateways: `IN_PIECES`, then the `TablePiece`s of the table and of each change.

After an empty request, as release 0.1.0 sends, each reply is a whole `RouteTable` within `MAX_MESSAGE`.
"""
IN_PIECES = b"pieces"
REVOCATIONS = f"/{SERVICE}/Revocations"
"""Nodes: the `Revocations` that they have kept, then the cluster's, now and at each change."""
REVISION = f"/{SERVICE}/Revision"
"""Gateways: an empty request, then the `revision` of a table that holds all that is stored by now."""
TRAFFIC = f"/{SERVICE}/Traffic"
"""Gateways: a `TrafficReport`, then an empty reply once it is stored."""
REQUEST_LOG = f"/{SERVICE}/RequestLog"
"""Gateways: a `LogBatch` as MessagePack, then an empty reply once it is stored."""
SPENDING = f"/{SERVICE}/Spending"
"""Gateways: a `GatewayCounts`, then `ClusterCounts` of all that budgets have spent, and of each change."""
SPENT = f"/{SERVICE}/Spent"
"""Gateways: a `GatewayCounts`, then an empty reply once it is stored."""
FETCH = f"/{SERVICE}/Fetch"
"""Nodes and servers: a `FetchRequest`, then the file's bytes."""
DIGESTS = f"/{SERVICE}/Digests"
"""Nodes: a `FetchRequest`, then the sha256 of each piece in the batch that has its offset, joined."""
SOURCE = f"/{SERVICE}/Source"
"""Nodes: their `Progress` with a set of files, then the `Source` to fetch the rest from."""
ADMIT = f"/{SERVICE}/Admit"
"""Nodes: an `Admission`, then an empty reply if the files may be sent."""
OFFER = f"/{SERVICE}/Offer"
"""Nodes: an `Offer`, then an empty reply once it is stored."""
GIVE_BACK = f"/{SERVICE}/GiveBack"
"""Nodes: the digest of a file in `DesiredState.lost` and then its bytes, then an empty reply."""
HOLDS = f"/{SERVICE}/Holds"
"""Servers: a `FetchRequest`, then the size of the file in this server's cache."""
NOTE = f"/{SERVICE}/Note"
"""Servers: a `NoteRequest`, then that note of this server's cache."""
PREPARE = f"/{SERVICE}/Prepare"
"""Servers: a `PrepareRequest`, then an empty reply once those weights are in its cache, or why they are not."""
RENEW = f"/{SERVICE}/Renew"
"""Anyone: `keys.UNDATED` or nothing, then `Certificates` for the key that the caller connected with."""
RENEW_LISTENER = f"/{SERVICE}/RenewListener"
"""Gateways: the certificate that they show clients, as PEM, then a new one with the same names."""
SLURM = f"/{SERVICE}/Slurm"
"""Nodes: an empty request, then their own `DesiredSetup`, or `NOT_IN_SLURM`."""
NOT_IN_SLURM = b"null"
ENV = f"/{SERVICE}/Env"
"""Nodes: the id of a replica that is placed on them, then its model's `env` as a JSON object."""
KEEP_LOG = f"/{SERVICE}/KeepLog"
"""Nodes: a `FailedLog`, then an empty reply once it is stored."""
LONGEST_LOG = 2**20
PERMIT = f"/{SERVICE}/Permit"
"""Nodes: a `PermitRequest`, then a `Permit` if that step of their turn is due."""
KEEP_OUTPUT = f"/{SERVICE}/KeepOutput"
"""Nodes: a `ScriptOutput`, then an empty reply once it is stored."""

REVOKED = "llmgw-revoked"
"""A key in the trailing metadata that a revoked certificate is refused with. An expired one gets the same code."""
MAX_MESSAGE = 16 * 2**20
"""The most that a server takes in one message, and that nodes and gateways of release 0.1.0 take."""


class DesiredState(Message):
    """What a node needs to know to choose which weights to keep, and which server to turn to."""

    models: frozenset[str]
    away: bool
    """It has a claim."""
    servers: list[str] = Field(default_factory=list)
    """Those that it may also try. Empty on SQLite."""
    lost: list[Blob] = Field(default_factory=list)
    """Only copies that the servers have lost, and that it is to give back if it has them."""
    report_every: float = Field(REPORT_EVERY, ge=REPORT_EVERY, le=60)


class Revocations(Message):
    """What a node keeps on its disk, for its runners and for a server that is restored from a backup."""

    gateways: list[str] = Field(default_factory=list)
    """The fingerprints of the keys that runners refuse."""
    mark: int | None = Field(None, ge=0, lt=2**63)
    """Changes whenever an API key or a gateway loses a right. None from a restored store that waits."""


class FetchRequest(Message):
    """Asks a server for a cached file, from an offset on."""

    sha256: Sha256
    offset: int = Field(0, ge=0)


class NoteRequest(Message):
    """Asks another server for one of its cache's notes."""

    kind: str = Field(pattern=r"^[a-z]{1,32}$")
    key: str = Field(pattern=r"^[a-z0-9-]{1,128}$")


class PrepareRequest(Message):
    """Asks another server to bring a model's weights into its cache."""

    weights: Weights
    engine: str


class FailedLog(Message):
    """The log of a failed replica on the calling node. It holds prompts, so it does not travel through Temporal."""

    replica: ReplicaId
    text: str = Field(max_length=LONGEST_LOG)


class Certificates(Message):
    """What the authority issues for one key, as PEM."""

    authority: str
    certificate: str
    renewal: str
    """A long-lived certificate for the same key, good for nothing but `Renew`."""
