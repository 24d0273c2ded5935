"""Problems of nodes: their silence, their health, their engines and Slurm."""

from collections import defaultdict
from collections.abc import Iterator

from llmgw.control.attention.problem import Problem, Remedy
from llmgw.control.attention.serving import outages
from llmgw.control.attention.snapshot import Snapshot
from llmgw.control.slurm.summary import describe_unconfined
from llmgw.proto.maintenance import HOLD
from llmgw.proto.slurm import OWNER as SLURM
from llmgw.proto.turns import OWNERS as TURN_OWNERS
from llmgw.proto.turns import Turn
from llmgw.proto.views import NodeView
from llmgw.store.claims import HEALTH
from llmgw.util.readable import count, few, format_duration


def _fault(node: NodeView) -> str:
    """What its own checks have found. That of a silent node is old news."""
    reasons = (claim.reason for claim in node.claims if claim.owner == HEALTH)
    return next(reasons) if node.status == "unhealthy" else ""


def _is_drained(node: NodeView) -> bool:
    return any(claim.effect == "drain" and claim.owner != SLURM for claim in node.claims)


def _emptied_by(node: NodeView) -> str:
    """The held domain that the node was emptied for, and in which it may well be switched off."""
    holds = (claim.owner for claim in node.claims if claim.effect == "drain" and claim.owner.startswith(HOLD))
    return "" if node.replicas else next(holds, "").removeprefix(HOLD)


def _is_expected(node: NodeView, turn: Turn | None) -> bool:
    """A reboot is silent, and a half-installed driver unhealthy. If either lasts, the turn fails."""
    if turn is None or node.replicas:
        return False
    return turn.step != "drain" if node.status == "unhealthy" else turn.step == "reboot"


def nodes(seen: Snapshot) -> Iterator[Problem]:
    alike, down = defaultdict(list), outages(seen)
    for node in seen.nodes:
        if node.holder == "unhealthy" and not _is_expected(node, seen.turns.get(node.id)):
            alike[node.status, _fault(node), _emptied_by(node)].append(node)
    for (status, fault, held), found in sorted(alike.items()):
        ids = [node.id for node in found]
        if status == "unhealthy":
            details, advice = [fault], "run `sudo llmgw doctor` on the machine"
        else:
            silence = max(0, round(seen.now - max(node.seen_at for node in found)))
            details = [f"last heard {format_duration(silence)} ago"]
            advice = (
                "check the machine, and its agent with `systemctl status llmgw-agent`; "
                "if it is gone for good, `llmgw node remove` it"
            )
        is_off = bool(held) and status != "unhealthy"
        if is_off:
            details.append(f"{held} is held")
            advice = f"if it is off for that work, switch it on again before you release {held}"
        if hosted := {replica for node in found for replica in node.replicas}:
            details.append(f"{count(len(hosted), 'replica')} there")
        if models := [model for model, hosts in down.items() if set(hosts).intersection(ids)]:
            # First, since a narrow screen cuts the end off.
            details.insert(0, f"{few(models)} {'is' if len(models) == 1 else 'are'} down")
        undrained = [node.id for node in found if not _is_drained(node)]
        yield Problem(
            kind="node_unhealthy" if status == "unhealthy" else "node_silent",
            severity="warning" if is_off else "critical",
            about="node",
            names=ids,
            title=status,
            detail="; ".join(details),
            advice=advice,
            remedy=Remedy("drain", {"nodes": " ".join(undrained)}) if undrained else None,
        )


def kept_out(seen: Snapshot) -> Iterator[Problem]:
    for id, held in sorted(seen.claims.items()):
        for claim in held:
            if claim.owner in TURN_OWNERS and id not in seen.turns:
                yield Problem(
                    kind="node_kept_out",
                    severity="warning",
                    about="node",
                    names=[id],
                    title=f"kept out by its {claim.owner}",
                    detail=claim.reason,
                    advice=f"mend that and {claim.owner} it again, or skip the check with `llmgw ctl uncordon {id}`",
                )


def engines(seen: Snapshot) -> Iterator[Problem]:
    failed = defaultdict(list)
    for node in seen.nodes:
        for name, engine in node.engines.items():
            if engine.state == "failed":
                failed[name, engine.choice].append(node)
    for (name, build), found in failed.items():
        ids = [node.id for node in found]
        yield Problem(
            kind="engine_failed",
            severity="warning",
            about="node",
            names=ids,
            title=f"{name} failed",
            detail=found[0].engines[name].detail,
            advice=f"mend the cause, then `llmgw ctl engine-build {ids[0]} {name} {build}`",
            remedy=Remedy("engine-build", {"nodes": " ".join(ids), "engine": name, "build": build}),
        )


def slurm(seen: Snapshot) -> Iterator[Problem]:
    if errors := seen.slurm_errors:
        yield Problem(
            kind="slurm_failed",
            severity="warning",
            about="slurm",
            names=list(errors),
            title="Slurm failed",
            detail=next(iter(errors.values())),
            advice="see `llmgw ctl slurm status`",
        )
    if seen.slurm_queue_error:
        yield Problem(
            kind="slurm_queue_unread",
            severity="warning",
            about="slurm",
            names=["queue"],
            title="unread",
            detail=f"no node is lent by demand, because {seen.slurm_queue_error}",
            advice="see `llmgw ctl slurm status`",
        )
    if ids := seen.slurm_unconfined_by:
        yield Problem(
            kind="slurm_unconfined",
            severity="warning",
            about="slurm",
            names=ids,
            title="no cgroups",
            detail=describe_unconfined(ids),
            advice=f"`llmgw ctl slurm nodes remove {' '.join(ids[:5])}`, and the other nodes confine their jobs",
        )
