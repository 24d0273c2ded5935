"""How the nodes that fit are ranked. The first scorer that tells two nodes apart decides, and after all, the fuller."""

from llmgw.placement.scorers import failures, pack, spread

OF_CELL = (failures.ON_NODE, spread.OVER_DOMAINS)
"""These come first. Each gives one score to all nodes with the same rack, feeds and number of failures."""
OF_NODE = (spread.OVER_NODES, pack.GPUS_OPENED)
