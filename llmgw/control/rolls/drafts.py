"""Which nodes a roll takes, in which order, and what it takes over from an unfinished one. It only reads."""

import secrets
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.control.maintenance import facility, turns
from llmgw.control.rolls import history
from llmgw.host import machine
from llmgw.proto.gpu_faults import NEEDS
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.proto.rolls import OWNER, Roll, RollRequest, Stop
from llmgw.proto.slurm import SlurmSettings
from llmgw.proto.turns import Work
from llmgw.store import claims, labels, nodes, slurm
from llmgw.util.errors import Refused
from llmgw.util.readable import few, naturally


class Draft(NamedTuple):
    """A roll that has not begun, with what its author should know."""

    roll: Roll
    warnings: list[str]


def draft(db: Connection, request: RollRequest) -> Draft:
    work, kept_out = request.work(), set(claims.nodes_of(db, OWNER))
    stops = _stops(db, request, kept_out)
    roll = Roll(
        series=secrets.token_hex(8),
        work=work,
        reason=request.reason or f"rolling {in_words(work)}",
        max_unavailable=request.max_unavailable,
        stops=stops,
        by_name=bool(request.nodes),
    )
    roll, warnings = history.go_on(history.recent(db), roll, request.resume, kept_out)
    for stop in roll.at("waiting"):
        # Otherwise a script that breaks machines would break one more each time that it is run again.
        if (node := nodes.require(db, stop.node)).presence != "here":
            raise Refused(
                f"the last roll stopped at {node.id}, which is {node.presence}; bring it back, "
                f"or add `--exclude {node.id}`, or forget it with `llmgw node remove {node.id}`"
            )
        if why := turns.obstacle(db, node):
            warnings.append(f"The roll waits at {node.id} for as long as {why}.")
        health = claims.get(db, node.id, claims.HEALTH)
        if why := gpu_fault(node) or (health.reason if health else None):
            warnings.append(f"{node.id} will fail its check unless the roll mends this: {why}.")
    warnings += [f"{stop.node} is left out: {stop.detail}." for stop in roll.at("skipped")]
    if not roll.at("waiting"):
        raise Refused(" ".join(["no node is left to roll.", *warnings[:10]]))
    warnings += [
        f"{s.node} is {' and '.join(s.duties)}, which is down with it."
        for s in roll.at("waiting")
        if s.duties
    ]
    if others := sorted(kept_out - {stop.node for stop in roll.at("waiting")}):
        warnings.append(
            f"An earlier roll keeps {few(others)} out, until a roll passes or `llmgw ctl uncordon`."
        )
    return Draft(roll, warnings)


def chosen(db: Connection, request: RollRequest) -> list[nodes.Node]:
    ids = facility.members(db, request.domain) if request.domain else dict.fromkeys(request.nodes)
    found = [nodes.require(db, id) for id in ids] or nodes.every(db)
    if not found:
        raise Refused("no node has joined; add one with `llmgw node add USER@ADDRESS`")
    return found


def gpu_fault(node: nodes.Node) -> str | None:
    """One that the node has before its turn would fail its check, and so stop the roll."""
    faults = (f"GPU {gpu.index} {NEEDS[gpu.fault.remedy]}" for gpu in node.machine.gpus if gpu.fault)
    return next((f"its {fault}" for fault in faults), None)


def in_words(work: Work) -> str:
    parts = [work.script.name] if work.script else []
    if work.reboot:
        parts.append("a reboot")
    return " and ".join(parts) or "a check"


def _stops(db: Connection, request: RollRequest, kept_out: set[str]) -> list[Stop]:
    in_force, settings, stops = labels.in_force(db), slurm.settings(db), []
    excluded = {nodes.require(db, id).id for id in request.exclude}
    for node in chosen(db, request):
        duties = duties_of(node, settings)
        if node.id in excluded:
            why: str | None = "--exclude names it"
        else:
            why = _why_not(node, duties, named=bool(request.nodes), kept_out=node.id in kept_out)
        rack = in_force[node.id].get(f"{LOCATION_PREFIX}rack")
        state = "skipped" if why else "waiting"
        stops.append(Stop(node=node.id, rack=rack, duties=duties, state=state, detail=why or ""))
    # The node that stopped the last roll is out already, and shows at once whether the cause is mended.
    return sorted(
        stops,
        key=lambda s: (
            s.node not in kept_out,
            bool(s.duties),
            s.rack is None,
            naturally(s.rack or ""),
            naturally(s.node),
        ),
    )


def _why_not(node: nodes.Node, duties: list[str], *, named: bool, kept_out: bool) -> str | None:
    """A node that a roll has kept out is not passed over for harm that the roll may have done."""
    why = turns.unfit(node)
    if node.presence != "here" and (named or not kept_out):
        why = f"it is {node.presence}"
    if named and why:
        raise Refused(f"{node.id} cannot be rolled: {why}")
    if named:
        return None
    if duties and not turns.unfit(node):
        return f"it is {' and '.join(duties)}; name it to roll it"
    return why or (None if kept_out else gpu_fault(node))


def duties_of(node: nodes.Node, settings: SlurmSettings) -> list[str]:
    found = []
    # A server that was started by hand has no unit to tell by.
    if node.machine.services or (node.machine.machine_id and node.machine.machine_id == machine.machine_id()):
        found.append("llmgw's head")
    if node.id == settings.controller:
        found.append("Slurm's controller")
    if settings.shared and settings.shared.server == node.id:
        found.append("the NFS server")
    elif settings.shared and settings.shared.nfs:
        host = settings.shared.nfs.partition(":/")[0].strip("[]")
        if host == node.machine.address or node.id in (host, host.partition(".")[0]):
            found.append("the NFS server")
    return found
