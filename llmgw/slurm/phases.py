"""The phases of a node's handover between llmgw and Slurm, and the ways from one to another."""

from llmgw.proto.slurm import Phase

TRANSITIONS: dict[tuple[Phase, Phase], str] = {
    ("llmgw", "lending"): "an operator, a schedule or demand lends it",
    ("llmgw", "reclaiming"): "Slurm may have it without a lend, as with --existing or after a restore",
    ("lending", "lent"): "its last replica is gone, and it has confirmed that it is open to jobs",
    ("lending", "llmgw"): "the lend is called off while the node can have no job",
    ("lending", "reclaiming"): "the lend is called off, and the node may have a job",
    ("lent", "reclaiming"): "an operator or demand reclaims it, its window ends, or it leaves Slurm",
    ("reclaiming", "lending"): "it is lent again before it is back",
    ("reclaiming", "llmgw"): "it has confirmed that its last job is gone and that none can start",
}


def check(node: str, old: Phase, new: Phase) -> None:
    """Any other move is a fault in llmgw, and must undo its whole transaction."""
    if old != new and (old, new) not in TRANSITIONS:
        raise RuntimeError(f"{node} cannot go from the phase {old} to {new}")
