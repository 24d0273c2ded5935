"""What an engine's folder provides. Each part is a module of that folder."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from llmgw.engines.arguments import Layout, has
from llmgw.engines.cuda import Build, NoBuild
from llmgw.engines.failures import Failures
from llmgw.engines.flags import Flags
from llmgw.engines.launch import Launch, Setting
from llmgw.engines.memory import Workload
from llmgw.engines.packages import CondaPackage, Wheels
from llmgw.engines.parsers import Parsers, with_model_args
from llmgw.engines.proof import Proof
from llmgw.proto.calls import ShardSpec
from llmgw.proto.estimate import Need
from llmgw.proto.models import ModelSpec, Profile
from llmgw.proto.routes import Dialect
from llmgw.proto.weights import Shape, Weights


class Builds(Protocol):
    """Which packages a machine needs, and how an install shows that it works."""

    PROGRAM: str
    """Inside an install."""
    ASK_VERSION: tuple[str, ...]
    """The arguments that make `PROGRAM` print the engine's version."""
    PUBLISHED: tuple[str, ...]
    """Every build's name. The one named `cpu`, if any, is for machines that no other suits."""

    def default_version(self, build: str) -> str: ...

    def choose(
        self, version: str, driver: str | None, capabilities: Iterable[str | None], build: str = "auto"
    ) -> Build | NoBuild:
        """`capabilities` has the compute capability of each GPU that it would run on, None where unknown."""

    def packages(self, version: str, build: str) -> CondaPackage | Wheels: ...

    def proof(self, prefix: Path, on_gpu: bool) -> Proof: ...


class Command(Protocol):
    """The engine's command line and environment."""

    FLAGS: Flags
    LENGTHENS_CONTEXT: tuple[str, ...]
    """The flags with which a model can take more tokens than it was trained for."""
    OPENS_PORTS: bool
    """Its processes talk to each other over TCP. The runner closes those ports to others."""
    NEEDS_PORTS: bool
    """Whether it needs a block of ports even on one node."""

    def check(self, spec: ModelSpec, profile: Profile) -> None:
        """Refuses what the engine cannot run, and `args` or `env` that would take over what llmgw sets."""

    def layout(self, profile: Profile) -> Layout: ...

    def slots(self, profile: Profile) -> int:
        """How many requests a replica works on at a time."""

    def model_args(
        self, spec: ModelSpec, weights: Weights, profile: Profile, capability: str | None
    ) -> list[str]:
        """The arguments that follow from the model and from the GPUs' compute capability. The server adds them."""

    def launch(self, shard: ShardSpec, setting: Setting) -> Launch:
        """The whole command line, with the paths, ports and GPUs that only the node knows."""


class Memory(Protocol):
    """How much memory the engine takes. A profile here has its context, its slots and all of its arguments."""

    def need(self, work: Workload, profile: Profile, gpu_size: int | None) -> Need | None:
        """A cautious estimate. None when the engine cannot run these weights in this way."""

    def least(self, work: Workload, profile: Profile) -> int:
        """What it is sure to need of a GPU, and 0 when nothing is sure. Without a context, the weights alone."""

    def usable(self, profile: Profile) -> float:
        """The part of a GPU that `need` may fill when the profile has the GPU whole."""

    def can_share(self, profile: Profile) -> bool:
        """Whether the arguments leave it to `gpu_memory` to say how much of a GPU the engine takes."""

    def can_split(self, shape: Shape, profile: Profile) -> bool:
        """Whether it can divide the model among the profile's nodes and GPUs."""

    def longest_context(self, work: Workload) -> int:
        """The most that it is given when the model sets no context."""


class FreeMemory(Protocol):
    """When the engine agrees that a GPU is free."""

    def tolerated(self, profile: Profile, size: int) -> int:
        """How much other processes may hold of a GPU that the profile takes whole."""

    def left_for_shares(self, size: int, foreign: int) -> int:
        """What all shares together may take of a GPU of which other processes hold `foreign`."""


class ParserChoice(Protocol):
    """Chooses the parsers for a model's tool calls and reasoning."""

    def choose(self, spec: ModelSpec, weights: Weights, profile: Profile | None = None) -> Parsers:
        """Those that `args` or the model name, or else those that its weights call for. Refuses an unknown name."""


class Architectures(Protocol):
    """Says whether the engine can load a model."""

    def refusal(self, spec: ModelSpec, weights: Weights, versions: Collection[str]) -> str | None:
        """Why none of these versions can load the weights, which are in the engine's format."""


@dataclass(frozen=True)
class Engine:
    """Gathers all that llmgw knows of one engine."""

    name: str
    title: str
    """As its makers spell it."""
    format: Literal["gguf", "safetensors"]
    """Of the weights that it loads."""
    architectures: Architectures
    builds: Builds
    command: Command
    memory: Memory
    free_memory: FreeMemory
    parsers: ParserChoice
    failures: Failures
    dialect: Dialect
    seed_flags: tuple[str, ...] = ()
    """If there are any, it reads a request's seed only with one of them."""

    def no_seed(self, spec: ModelSpec, profile: Profile) -> str:
        """Why a replica would ignore a request's seed, or nothing."""
        if not self.seed_flags or has(with_model_args(spec, self.name, profile), *self.seed_flags):
            return ""
        return f"{self.title} reads it only if an operator puts {self.seed_flags[0]} in the model's `args`"
