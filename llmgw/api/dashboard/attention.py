"""What is wrong, worst first, each with the action most likely to mend it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote
from typing import Literal

from llmgw.api.dashboard.overview import LATELY, Overview, Tile
from llmgw.api.dashboard.wording import count, relative, url
from llmgw.proto.accounts import Role
from llmgw.proto.maintenance import OPERATOR, DomainView
from llmgw.proto.views import ProblemView
from llmgw.store.claims import HEALTH
from llmgw.util.readable import few, format_duration, format_power


@dataclass(frozen=True)
class Problem:
    tone: Literal["bad", "warn"]
    subject: str
    what: str
    detail: str
    advice: str
    """What to do, for someone at a terminal."""
    page: str
    fix: str = ""
    """The label of the dashboard's button, which opens `fix_at`."""
    fix_at: str = ""
    fix_needs: Role = "operator"

    def view(self) -> ProblemView:
        return ProblemView(
            severity="critical" if self.tone == "bad" else "warning",
            subject=self.subject,
            what=f"{self.what}: {self.detail}" if self.detail else self.what,
            fix=self.advice,
        )


def is_over(domain: DomainView) -> bool:
    return domain.usable is not None and round(domain.draw - domain.usable, 3) > 0


def _about(tiles: list[Tile], search: str) -> tuple[str, str]:
    ids = [tile.node.id for tile in tiles]
    return few(ids, 3), url(f"/nodes/{ids[0]}") if len(ids) == 1 else url(q=search)


def _nodes(tiles: list[Tile]) -> Iterator[Problem]:
    """Nodes with the same trouble are one problem, so that a dead switch does not fill the page."""
    alike = defaultdict(list)
    for tile in tiles:
        if tile.holder == "unhealthy":
            reason = "".join(claim.reason for claim in tile.node.claims if claim.owner == HEALTH)
            alike[tile.state, reason if tile.state == "unhealthy" else ""].append(tile)
    for (state, reason), found in sorted(alike.items()):
        subject, page = _about(found, state)
        detail = reason or f"last heard {relative(max(tile.node.seen_at for tile in found))}"
        if hosted := len({replica.id for tile in found for replica in tile.replicas}):
            detail += f"; {count(hosted, 'replica')} there"
        undrained = [
            tile.node.id
            for tile in found
            if not any(claim.owner == OPERATOR and claim.effect == "drain" for claim in tile.node.claims)
        ]
        fix = ("Drain", url("/drain", nodes=" ".join(undrained))) if undrained else ()
        advice = (
            "run `sudo llmgw doctor` on the machine"
            if state == "unhealthy"
            else "check the machine, and its agent with `systemctl status llmgw-agent`; "
            "if it is gone for good, `llmgw node remove` it"
        )
        yield Problem("bad", subject, state, detail, advice, page, *fix)


def _engines(tiles: list[Tile]) -> Iterator[Problem]:
    failed = defaultdict(list)
    for tile in tiles:
        for name, engine in tile.node.engines.items():
            if engine.state == "failed":
                failed[name].append(tile)
    for name, found in failed.items():
        first, ids = found[0].node, [tile.node.id for tile in found]
        again = url("/engine-build", nodes=" ".join(ids), engine=name, build=first.engines[name].choice)
        same_choice = len({tile.node.engines[name].choice for tile in found}) == 1
        fix = ("Try again", again) if same_choice else ()
        detail = first.engines[name].detail
        advice = (
            f"mend the cause, then `llmgw ctl engine-build {first.id} {name} {first.engines[name].choice}`"
        )
        yield Problem("warn", few(ids, 3), f"{name} failed", detail, advice, url(f"/nodes/{first.id}"), *fix)


def _models(seen: Overview) -> Iterator[Problem]:
    cut_off = defaultdict(set)
    for tile in seen.tiles:
        for replica in tile.replicas:
            if replica.state == "unreachable":
                cut_off[replica.model].add(tile.node.id)
    for model in seen.models:
        if model.state in ("failed", "unplaced"):
            # A model that serves in part may only want too many replicas. Otherwise its settings are at fault.
            scale = url("/scale", model=model.name, replicas=model.replicas)
            too_many = model.serving and model.state == "unplaced"
            fix = ("Scale", scale) if too_many else ("Edit", url("/apply", model=model.name))
            command = "explain-placement" if model.state == "unplaced" else "logs"
            advice = f"read `llmgw ctl {command} {quote(model.name)}`, then apply the corrected model"
            if model.endpoints:
                advice = "start the servers behind its `endpoints`, or correct their addresses"
            yield Problem(
                "warn" if model.serving else "bad",
                model.name,
                model.state,
                model.detail,
                advice,
                url("/model", name=model.name),
                *fix,
            )
        elif model.state == "starting" and not model.serving and model.name in cut_off:
            detail = f"it was on {few(sorted(cut_off[model.name]), 3)}; {model.detail}"
            advice = "wait for its replacement, which `llmgw ctl replicas` shows, or bring the node back"
            yield Problem("bad", model.name, "down", detail, advice, url("/model", name=model.name))
        elif model.endpoints_down:
            advice = "start the server behind it, or take it out of the model's `endpoints`"
            page = url("/model", name=model.name)
            yield Problem("warn", model.name, "endpoint down", model.detail, advice, page)


def _weights(seen: Overview) -> Iterator[Problem]:
    for source, blobs in seen.lost_files.items():
        detail = (
            f"the server's copy of {few([blob.name for blob in blobs], 3)} is damaged or missing, "
            "and no node has given it back"
        )
        advice = "put the original back and apply the model again, or start a node that has served it"
        yield Problem("bad", source, "only copy lost", detail, advice, url("/models"))


def _domains(seen: Overview) -> Iterator[Problem]:
    for each in seen.domains:
        page = url(q=each.domain)
        if is_over(each) and each.usable is not None and each.cap is not None:
            detail = (
                f"counts {format_power(each.draw)}; {format_power(each.usable)} of its "
                f"{format_power(each.cap)} cap is usable"
            )
            fix = () if each.hold else ("Hold", url("/hold", domain=each.domain))
            tone: Literal["bad", "warn"] = "bad" if each.draw > each.cap else "warn"
            advice = "drain one of its nodes, or lower a model's replicas"
            yield Problem(tone, each.domain, "over power", detail, advice, page, *fix)
        if each.hold and each.hold.state == "draining":
            detail = f"held by {each.hold.author} {relative(each.hold.since)}; not yet safe to power off"
            release = url("/release", domain=each.domain)
            advice = f"wait, or end the hold with `llmgw ctl facility release {quote(each.domain)}`"
            yield Problem("warn", each.domain, "draining", detail, advice, page, "Release", release)


def _operations(seen: Overview) -> Iterator[Problem]:
    for each in seen.operations:
        page = url("/operation", id=each.id)
        step = each.step.partition("\n")[0]
        advice = f"see `llmgw ctl operations {quote(each.id)}`"
        if each.shown_state == "failed":
            yield Problem("warn", each.id, "failed", step, advice, page)
        elif each.state == "running" and each.question:
            yield Problem("warn", each.id, "waits for an answer", step, advice, page)


def _gateways(seen: Overview) -> Iterator[Problem]:
    for each in seen.outdated_gateways:
        advice = (
            "read `journalctl -u llmgw-gateway` on its machine; if it is gone for good, "
            f"run `sudo llmgw server revoke-gateway {quote(each.name)}`"
        )
        yield Problem("bad", f"gateway {each.name}", "out of date", each.why, advice, url("/models"))
    if seen.models and not seen.load.known:
        which = (
            "one of them is silent" if seen.load.gateways else "none is heard, so clients may get no answer"
        )
        detail = f"{which}; check that `llmgw gateway run` is running, and can reach the server"
        advice = "read `journalctl -u llmgw-gateway` on the gateway's machine"
        tone: Literal["bad", "warn"] = "warn" if seen.load.gateways else "bad"
        yield Problem(tone, "gateway", "silent", detail, advice, url("/models"))
    failed, every = seen.lately.requests.get("failed", 0), sum(seen.lately.requests.values())
    if failed >= max(5, every / 20):
        detail = f"{failed:,} of {every:,} in the last {format_duration(LATELY)}"
        advice = "find the model with `llmgw ctl models`, and read `llmgw ctl logs MODEL`"
        yield Problem("bad", "requests", "failing", detail, advice, url("/models", period="15m"))


def _slurm(seen: Overview) -> Iterator[Problem]:
    if errors := seen.slurm_errors:
        detail, advice = next(iter(errors.values())), "see `llmgw ctl slurm status`"
        yield Problem("warn", few(list(errors), 3), "Slurm failed", detail, advice, url("/slurm"))


def _restore(seen: Overview) -> Iterator[Problem]:
    if seen.restore.waiting:
        fix = "Confirm", url("/confirm-restore")
        advice = "run `sudo llmgw server confirm-restore`"
        yield Problem(
            "bad", "restore", "not confirmed", seen.restore.summary, advice, url("/restore"), *fix, "admin"
        )


def problems(seen: Overview) -> list[Problem]:
    found = [
        *_restore(seen),
        *_gateways(seen),
        *_models(seen),
        *_weights(seen),
        *_nodes(seen.tiles),
        *(Problem("warn", *finding) for finding in seen.maintenance),
        *_domains(seen),
        *_engines(seen.tiles),
        *_slurm(seen),
        *_operations(seen),
    ]
    return sorted(found, key=lambda problem: problem.tone != "bad")
