"""Problems that clients notice: gateways, requests and models."""

from collections.abc import Iterator
from functools import partial
from shlex import quote

from llmgw.control.attention.problem import Problem, Remedy
from llmgw.control.attention.snapshot import RECENT, Snapshot
from llmgw.control.models.model_status import replica_state
from llmgw.proto.views import ModelView
from llmgw.util.readable import few, format_duration


def gateways(seen: Snapshot) -> Iterator[Problem]:
    for each in seen.outdated_gateways:
        yield Problem(
            kind="gateway_out_of_date",
            severity="critical",
            about="gateway",
            names=[f"gateway {each.name}"],
            title="out of date",
            detail=each.why,
            advice="read `journalctl -u llmgw-gateway` on its machine; if it is gone for good, "
            f"run `sudo llmgw server revoke-gateway {quote(each.name)}`",
        )
    if seen.models and not seen.load.known:
        others = bool(seen.load.gateways)
        which = "one of them is silent" if others else "none is heard, so clients may get no answer"
        yield Problem(
            kind="gateway_silent",
            severity="warning" if others else "critical",
            about="gateway",
            names=["gateway"],
            title="silent",
            detail=f"{which}; check that it is running, and can reach the server",
            advice="read `journalctl -u llmgw-gateway` on the gateway's machine",
        )


def requests(seen: Snapshot) -> Iterator[Problem]:
    counts = seen.recent_traffic.requests
    failed, every = counts.get("failed", 0), sum(counts.values())
    if failed >= max(5, every / 20):
        yield Problem(
            kind="requests_failing",
            severity="critical",
            about="gateway",
            names=["requests"],
            title="failing",
            detail=f"{failed:,} of {every:,} in the last {format_duration(RECENT)}",
            advice="find the model with `llmgw ctl models`, and read `llmgw ctl logs MODEL`",
        )


def outages(seen: Snapshot) -> dict[str, list[str]]:
    """The models that nothing serves, each with the silent or unhealthy nodes that its replicas were on."""
    broken = {node.id for node in seen.nodes if node.holder == "unhealthy"}
    found = {}
    for model in seen.models:
        if model.replicas and not model.serving and model.state != "deleting":
            hosts = {node for replica in seen.replicas[model.name] for node in replica.nodes}
            if hosts & broken:
                found[model.name] = sorted(hosts & broken)
    return found


def models(seen: Snapshot) -> Iterator[Problem]:
    down = outages(seen)
    for model in seen.models:
        if problem := _of_model(seen, model, down.get(model.name, [])):
            yield problem


def _of_model(seen: Snapshot, model: ModelView, broken_nodes: list[str]) -> Problem | None:
    """Its worst trouble only, since the others follow from that one."""
    name, edit = quote(model.name), Remedy("apply", {"model": model.name})
    answers = model.state == "serving" if model.endpoints else bool(model.serving)
    problem = partial(
        Problem,
        severity="warning" if answers else "critical",
        about="model",
        names=[model.name],
        title=model.state,
        detail=model.detail,
    )
    if model.state == "deleting":
        return None
    if model.endpoints_down:
        return problem(
            kind="endpoint_down",
            title="endpoint down" if answers else "failed",
            advice="start the server behind it, or correct the model's `endpoints`",
            remedy=edit,
        )
    if broken_nodes:
        otherwise = {
            "unplaced": f"make room; `llmgw ctl explain-placement {name}` says what is in the way",
            "failed": f"read `llmgw ctl logs {name}`",
        }.get(model.state, "wait for the replacement, which `llmgw ctl replicas` shows")
        return problem(
            kind="model_down",
            title="down",
            detail=f"it was on {few(broken_nodes, 3)}; {model.detail}",
            advice=f"bring {few(broken_nodes, 3)} back, or {otherwise}",
        )
    if model.state == "unplaced":
        # A model that serves in part may only want too many replicas. Otherwise its settings are at fault.
        scale = Remedy("scale", {"model": model.name, "replicas": model.replicas})
        return problem(
            kind="model_unplaced",
            advice=f"read `llmgw ctl explain-placement {name}`, then apply the corrected model",
            remedy=scale if answers else edit,
        )
    if model.state == "failed":
        advice = f"read `llmgw ctl logs {name}`, then apply the corrected model"
        return problem(kind="model_failed", advice=advice, remedy=edit)
    crashed = [each for each in seen.replicas[model.name] if replica_state(each) in ("failed", "restarting")]
    if crashed and model.serving < model.replicas:
        return problem(
            kind="model_degraded" if answers else "model_down",
            title="degraded" if answers else "down",
            detail=f"{model.detail}; {crashed[-1].id} is {replica_state(crashed[-1])}",
            advice=f"llmgw is trying again; `llmgw ctl logs {name}` says why the engine ended",
        )
    # Neither a model's first start nor its return from zero on load is an outage.
    expected = model.name in seen.have_served and not (model.range and model.range[0] == 0)
    if expected and model.replicas and not model.serving and not model.endpoints:
        advice = "wait for its next replica, which `llmgw ctl replicas` shows"
        return problem(kind="model_down", title="down", advice=advice)
    return None


def weights(seen: Snapshot) -> Iterator[Problem]:
    for source, blobs in seen.lost_files.items():
        yield Problem(
            kind="weights_lost",
            severity="critical",
            about="weights",
            names=[source],
            title="only copy lost",
            detail=f"the server's copy of {few([blob.name for blob in blobs], 3)} is damaged or missing, "
            "and no node has given it back",
            advice="put the original back and apply the model again, or start a node that has served it",
        )
