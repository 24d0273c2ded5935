"""Try other nodes before those where the model has failed."""

from collections import Counter
from collections.abc import Iterable

from llmgw.placement.scorers.scorer import Scorer
from llmgw.proto.fleet import Failure

ON_NODE = Scorer(score=lambda request, host, _: request.failed.get(host.id, 0))


def by_node(failures: Iterable[Failure]) -> dict[str, int]:
    return dict(Counter(node for failure in failures for node in failure.nodes))
