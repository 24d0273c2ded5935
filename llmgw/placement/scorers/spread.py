"""Keep a model's replicas apart: over racks and feeds, then over nodes."""

from llmgw.placement.scorers.scorer import Scorer

OVER_DOMAINS = Scorer(
    score=lambda request, host, _: request.spread.crowding(host),
    lowest=lambda request: request.spread.least_crowding(),
)
OVER_NODES = Scorer(score=lambda request, host, _: request.spread.nodes.get(host.id, 0))
