"""One model's replicas, sorted by what is to become of them."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from llmgw.proto.fleet import Claim, Failure, Fallback, Keeps, Model, Replica


class Drain(NamedTuple):
    """Says why and by when a replica must leave: its nodes' claims, and the first such node. Infinity is never."""

    claims: tuple[Claim, ...]
    node: str
    own_reason: str = ""
    """Set if no node of its is draining, and the replica alone must leave."""

    @property
    def reason(self) -> str:
        return self.own_reason or f"{self.node} is draining"

    @property
    def grace_ends(self) -> float:
        return min(inf if claim.grace_ends is None else claim.grace_ends for claim in self.claims)

    @property
    def deadline(self) -> float:
        return min(inf if claim.deadline is None else claim.deadline for claim in self.claims)

    @property
    def due(self) -> float:
        return min(self.grace_ends, self.deadline)


@dataclass(slots=True, eq=False)
class ModelReplicas:
    """Tells the planner what one model has and lacks. It follows the plan as replicas are started and stopped."""

    model: Model
    now: float
    serving: list[Replica] = field(default_factory=list)
    loading: list[Replica] = field(default_factory=list)
    """Also those that this plan starts, or promises room to."""
    lost: list[Replica] = field(default_factory=list)
    drains: dict[str, Drain] = field(default_factory=dict)
    winding_down: bool = False
    """One of them is stopping, on nodes that will confirm it."""
    waiting: list[Replica] = field(default_factory=list)
    """Those that this plan promises room to."""
    unplaced: list[Fallback] = field(default_factory=list)
    """For each replica with no place, the version that was tried."""
    update_stuck: bool = False
    needs_consent: bool = False

    def drop(self, replica: Replica) -> None:
        for group in self.serving, self.loading, self.lost:
            group[:] = [each for each in group if each is not replica]

    @property
    def healthy(self) -> int:
        """How many take requests just now."""
        return sum(not each.restarting for each in self.serving)

    @property
    def latest(self) -> Fallback:
        return Fallback(self.model.version, self.model.profiles, self.model.failures, self.model.have_weights)

    @property
    def on_trial(self) -> bool:
        """The latest version has yet to serve, and an earlier one did."""
        model = self.model
        return model.fallback is not None and all(each.version != model.version for each in self.serving)

    @property
    def proven(self) -> Fallback:
        """The version that missing replicas can rely on."""
        return self.model.fallback if self.model.fallback and self.on_trial else self.latest

    @property
    def may_try(self) -> bool:
        version = self.model.version
        return not self.awaiting_retry(self.latest) and all(each.version != version for each in self.loading)

    def awaiting_retry(self, version: Fallback) -> list[Failure]:
        return [failure for failure in version.failures if failure.retry_at > self.now]

    def floor(self, keeps: Keeps) -> int:
        """How many replicas must go on serving."""
        model = self.model
        wanted = {
            "all": model.replicas,
            "last": max(1, model.keep_serving),
            "keep_serving": model.keep_serving,
            "none": 0,
        }
        return min(wanted[keeps], model.replicas)

    def fails(self, version: Fallback) -> bool:
        """Whether a replica of that version has failed, and none that was started since serves."""
        newest = max((each.created_at for each in self.serving), default=-inf)
        return any(newest < failure.retry_at for failure in version.failures)

    @property
    def missing(self) -> int:
        """Negative while a replacement runs beside the replica that it replaces."""
        return (
            self.model.replicas
            - len(self.serving)
            - len(self.loading)
            - len(self.awaiting_retry(self.proven))
        )

    @property
    def draining(self) -> list[Replica]:
        """Those that serve and must leave, in the order in which they move."""
        found = [each for each in self.serving if each.id in self.drains]
        return sorted(found, key=lambda each: (self.drains[each.id].due, each.id))

    @property
    def outdated(self) -> list[Replica]:
        return [r for r in self.serving if r.version != self.model.version and r.id not in self.drains]

    def staying(self, version: int) -> list[Replica]:
        """Those that a new replica keeps away from. Counting ones that it outlives would spoil the spread."""
        every = version != self.model.version
        found = self.serving + self.loading
        return [each for each in found if each.id not in self.drains and (every or each.version == version)]
