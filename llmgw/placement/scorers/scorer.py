"""What every scorer is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from llmgw.placement.host import Gpus, Host
from llmgw.placement.spread import Spread
from llmgw.proto.models import Profile


@dataclass(frozen=True, slots=True)
class Request:
    """Tells the scorers about the replica that is to be placed."""

    profile: Profile
    spread: Spread
    failed: Mapping[str, int]
    """How often its version has failed on each node."""


@dataclass(frozen=True, slots=True)
class Scorer:
    """Ranks the nodes that fit by one criterion. A lower score is better."""

    score: Callable[[Request, Host, Gpus], Any]
    lowest: Callable[[Request], Any] = lambda _: 0
    """No node that a search has yet to read scores lower. The closer this is, the fewer it reads."""
