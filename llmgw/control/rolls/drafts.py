"""Which nodes a roll takes, in which order, and what it takes over from an unfinished one. It only reads."""

import secrets
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.control.maintenance import facility, turns
from llmgw.host import machine
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.proto.rolls import OWNER, Roll, RollRequest, Stop
from llmgw.proto.slurm import SlurmSettings
from llmgw.proto.turns import Work
from llmgw.store import claims, labels, nodes, rolls, slurm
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
    )
    roll, warnings = _after(rolls.last(db), roll, request.resume)
    for stop in roll.at("waiting"):
        # Otherwise a script that breaks machines would break one more each time that it is run again.
        if (node := nodes.require(db, stop.node)).presence != "here":
            raise Refused(
                f"the last roll stopped at {node.id}, which is {node.presence}; bring it back, "
                f"or name the other nodes, or forget it with `llmgw node remove {node.id}`"
            )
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


def is_same_change(one: Work, other: Work) -> bool:
    """A check and a time limit change nothing on a node, so they may differ."""
    digests = {work.script.sha256 if work.script else None for work in (one, other)}
    return len(digests) == 1 and one.reboot == other.reboot


def in_words(work: Work) -> str:
    parts = [work.script.name] if work.script else []
    if work.reboot:
        parts.append("a reboot")
    return " and ".join(parts) or "a check"


def _stops(db: Connection, request: RollRequest, kept_out: set[str]) -> list[Stop]:
    in_force, settings, stops = labels.in_force(db), slurm.settings(db), []
    for node in chosen(db, request):
        duties, why = duties_of(node, settings), turns.unfit(node)
        if node.presence != "here" and (request.nodes or node.id not in kept_out):
            why = f"it is {node.presence}"
        if why and request.nodes:
            raise Refused(f"{node.id} cannot be rolled: {why}")
        if duties and not request.nodes:
            why = f"it is {' and '.join(duties)}; name it to roll it"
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


def _after(earlier: Roll | None, roll: Roll, resume: bool | None) -> tuple[Roll, list[str]]:
    """Goes on from `earlier`, if that has left any of the same nodes undone."""
    known = {stop.node: stop for stop in (*earlier.elsewhere, *earlier.stops)} if earlier else {}
    wanted = [known[stop.node] for stop in roll.at("waiting") if stop.node in known]
    if earlier is None or resume is False or not any(stop.state in ("waiting", "failed") for stop in wanted):
        if resume:
            raise Refused("the last roll has left none of these nodes undone, so there is nothing to resume")
        return roll, []
    done, same = (
        [stop.node for stop in wanted if stop.state == "done"],
        is_same_change(earlier.work, roll.work),
    )
    if not same and not resume:
        again = f"The last roll made another change, so this one also takes {few(done)}. --resume skips what that did."
        return roll, [again] if done else []
    stops = [known[stop.node] if stop.node in done else stop for stop in roll.stops]
    taken = {stop.node for stop in stops if stop.state != "skipped"}
    changes = {
        "series": earlier.series if same else roll.series,
        "stops": stops,
        "elsewhere": [stop for stop in known.values() if stop.node not in taken],
    }
    going_on = (
        f"Going on from the last roll, which has done {few(done)}. --start-over takes every node again."
    )
    return roll.model_copy(update=changes), [going_on] if done else []
