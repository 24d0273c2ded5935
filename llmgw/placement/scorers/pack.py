"""Share GPUs that are shared already, so that whole ones stay free for large replicas."""

from llmgw.placement.host import Gpus, Host
from llmgw.placement.scorers.scorer import Request, Scorer


def _opened(request: Request, host: Host, gpus: Gpus) -> int:
    """How many whole GPUs a share would break into."""
    return 0 if request.profile.gpu_memory is None else sum(index not in host.sharers for index in gpus)


def _on_an_unshared_node(request: Request) -> int:
    return 0 if request.profile.gpu_memory is None else request.profile.gpu_count


GPUS_OPENED = Scorer(score=_opened, lowest=_on_an_unshared_node)
