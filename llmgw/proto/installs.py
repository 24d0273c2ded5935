"""The messages and calls of `InstallEngine`, and the operator's choice of a build."""

from pydantic import Field

from llmgw.proto.base import Message
from llmgw.proto.calls import Call, Ref, Seen
from llmgw.proto.files import Blob, CondaLock
from llmgw.proto.names import EngineName
from llmgw.proto.views import Body, EngineView
from llmgw.util.errors import NotFound


class Unsupported(NotFound):
    """No package of the engine suits this machine. Unlike a failure, it is not tried again."""


class Target(Message):
    """All that decides which packages a node gets."""

    engine: EngineName
    version: str
    """`<=N` is the newest that is not after N."""
    build: str
    platform: str
    glibc: str

    def __str__(self) -> str:
        return f"{self.engine} {self.version} ({self.build})"


class Attempt(Message):
    """An install's intent in the store."""

    target: Target | None = None
    """None once the install is called off."""
    circumstances: str = ""
    """A digest of what else could make a failed install succeed."""
    number: int = 1
    unsupported: str | None = None


class InstallIntent(Seen):
    """What `InstallEngine` is to install now."""

    node: str
    target: Target | None = None
    """None when there is nothing to install."""
    gpu_classes: list[str] = Field(default_factory=list)
    """Those to prove it on."""
    outcome: str = ""
    """Why there is nothing to install."""
    failed: bool = False
    cancelled: bool = False


class EnginePackages(Message):
    """The files in the server's cache from which a node installs an engine."""

    target: Target
    version: str
    """The one that the packages hold."""
    lock: CondaLock
    wheels: list[Blob] = Field(default_factory=list)

    @property
    def blobs(self) -> list[Blob]:
        return [*(package.blob for package in self.lock.packages), *self.wheels]


class Unpacked(Message):
    """An install that is whole, and has yet to prove itself."""

    prefix: str = Field(pattern=r"^[0-9A-Za-z][0-9A-Za-z.+_-]{0,127}$")


class Trial(Message):
    """Tells a node to prove that an unpacked engine runs."""

    target: Target
    version: str
    prefix: str
    gpu_classes: list[str]


DECIDE_INSTALL: Call[Ref, InstallIntent] = Call(
    "decide_install", "Decide what is to be installed", InstallIntent
)
FETCH_ENGINE: Call[InstallIntent, EnginePackages] = Call(
    "fetch_engine", "Download the engine's packages", EnginePackages
)
INSTALL_ENGINE: Call[EnginePackages, Unpacked] = Call("install_engine", "Unpack the engine", Unpacked)
PROVE_ENGINE: Call[Trial, None] = Call("prove_engine", "Prove that the engine runs")
"""Puts the install to use once it has computed."""


class BuildRequest(Body):
    """The build of an engine that an operator chooses."""

    engine: str = Field(max_length=64)
    build: str = Field(max_length=64)


class BuildChosen(Message):
    """The state of a node's engine once its build has been chosen."""

    node: str
    engine: EngineName
    view: EngineView | None
    """None for an engine that the node does not want."""
    connected: bool
    operation: str | None
    """The install to follow, if there is one."""
