"""What is known of each kind of workflow before it starts: how it is labelled in Temporal, and its revision."""

import re
from dataclasses import dataclass

from temporalio.common import SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from llmgw.proto.calls import Ref
from llmgw.proto.maintenance import HOLD

NODE = SearchAttributeKey.for_keyword_list("Node")
MODEL = SearchAttributeKey.for_keyword("Model")
DOMAIN = SearchAttributeKey.for_keyword("Domain")
REVISION = "revision"
"""The field of a run's memo that says which revision of the workflow started it."""


@dataclass(frozen=True)
class Kind:
    """How one kind of workflow is labelled, and which revision of it this release has."""

    summary: str
    """With places for the fields of `Subject`."""
    revision: int = 0
    """Raise it when the workflow's steps change. The sweep then starts its older runs again, from the store."""


KINDS = {
    "Reconcile": Kind("Place replicas whenever the fleet changes"),
    "Replica": Kind("Serve {model} on {nodes}"),
    "InstallEngine": Kind("Install {name} on {nodes}", revision=1),
    "OnboardNode": Kind("Make the machine at {name} a node", revision=1),
    "RemoveNode": Kind("Uninstall and remove {nodes}"),
    "AcceptGpus": Kind("Accept the GPUs of {nodes}"),
    "Facility": Kind("Take holds and releases", revision=1),
    "HoldDomain": Kind("Hold {domain}", revision=1),
    "BookedHold": Kind("Hold {domain} at its booked time"),
    "RestartReplicas": Kind("Restart replicas of {model}"),
    "Rebalance": Kind("Spread the replicas again"),
    "DrainNode": Kind("Drain {nodes}", revision=1),
    "MaintainNode": Kind("Drain, maintain, check and return {nodes}", revision=1),
    "RollNodes": Kind("Give the nodes their turns of maintenance, rack by rack"),
    "StageWeights": Kind("Copy the weights of {model} to the nodes", revision=1),
    "SlurmCluster": Kind("Keep Slurm set up on its machines", revision=1),
    "SlurmHandover": Kind("Lend {nodes} to Slurm, and take it back", revision=1),
    "SlurmSchedule": Kind("Lend nodes to Slurm in the window {name}"),
    "SlurmAuto": Kind("Lend nodes to Slurm and take them back, as demand changes"),
    "UpgradeNodes": Kind("Upgrade the nodes, rack by rack", revision=1),
}


@dataclass(frozen=True)
class Subject:
    """What an operation works on."""

    nodes: tuple[str, ...] = ()
    model: str = ""
    domain: str = ""
    name: str = ""

    def search_attributes(self) -> TypedSearchAttributes:
        found = [SearchAttributePair(NODE, list(self.nodes))] if self.nodes else []
        names = [
            SearchAttributePair(key, name)
            for key, name in ((MODEL, self.model), (DOMAIN, self.domain))
            if name
        ]
        return TypedSearchAttributes([*found, *names])


def subject_of(ref: Ref) -> Subject:
    """A replica's nodes and model are not in its name, and have to come from the store."""
    node, _, rest = ref.subject.partition("/")
    match ref.kind:
        case "DrainNode" if rest.startswith(HOLD):
            return Subject(nodes=(node,), domain=rest.removeprefix(HOLD))
        case "AcceptGpus" | "DrainNode" | "InstallEngine" | "MaintainNode" | "RemoveNode" | "SlurmHandover":
            return Subject(nodes=(node,), name=rest)
        case "HoldDomain" | "BookedHold":
            return Subject(domain=ref.subject)
        case "StageWeights" | "RestartReplicas":
            return Subject(model=ref.subject)
    return Subject(name=ref.subject)


def summary(ref: Ref, subject: Subject) -> str:
    words = KINDS[ref.kind].summary.format(
        nodes=", ".join(subject.nodes) or "no node",
        model=subject.model or subject.name,
        domain=subject.domain,
        name=subject.name,
    )
    return as_markdown(words[:150])


def as_markdown(text: str) -> str:
    """Temporal's web UI renders Markdown. A reason or an engine's error must not become a link or an image there."""
    return re.sub(r"[\\`*_\[\]<>&#|~!@]|(?<=www)\.|:(?=//)", r"\\\g<0>", text)
