"""The node exporters, as Prometheus discovers them."""

from collections import defaultdict

from sqlalchemy import Connection

from llmgw.host.exporter import PORT
from llmgw.proto.address import Address
from llmgw.proto.facility import domains_of
from llmgw.proto.monitoring import TargetGroup
from llmgw.store import labels, nodes


def targets(db: Connection) -> list[TargetGroup]:
    """Lost nodes stay, so that Prometheus shows them as down.

    A change of label starts each of a node's series anew, so nothing here follows its state.
    """
    overrides, groups = labels.by_node(db), []
    for node in nodes.every(db):
        if node.machine.node_exporter:
            places = defaultdict(list)
            for domain in domains_of(labels.merged(node.machine.labels, overrides[node.id])):
                kind, _, name = domain.partition(":")
                places[kind].append(name)
            located = {kind: ",".join(sorted(names)) for kind, names in places.items()}
            address = str(Address(node.machine.address, PORT))
            groups.append(TargetGroup(targets=[address], labels={"node": node.id} | located))
    return groups
