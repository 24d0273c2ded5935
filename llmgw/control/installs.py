"""Which engines a node has, and which it should be given."""

import time

from sqlalchemy import Connection

from llmgw.artifacts.cache import key_of
from llmgw.config.server import EngineSettings, ServerConfig
from llmgw.engines import builds
from llmgw.engines.builds import Wanted
from llmgw.engines.packages import CPU
from llmgw.proto.calls import install_ref
from llmgw.proto.installs import Attempt, BuildChosen, BuildRequest, Target
from llmgw.proto.names import BUILDS, ENGINES, EngineName, engine_named
from llmgw.proto.views import EngineView
from llmgw.store import engine_builds, events, nodes, operations
from llmgw.store.decisions import Change
from llmgw.store.engine_builds import Choice
from llmgw.store.nodes import Node
from llmgw.store.operations import SYSTEM, Operation
from llmgw.store.parsed import ParseCache
from llmgw.util.errors import BadInput, Refused

MOST_ATTEMPTS = 8
"""At one install in unchanged circumstances, before it waits for the operator."""
_NO_SETTINGS = EngineSettings()
_wishes = {engine: ParseCache(builds.wanted) for engine in ENGINES}
_abilities = {engine: ParseCache(builds.runs_on) for engine in ENGINES}


class Records(dict[str, Operation]):
    """The installs by their ids, with the operator's choices: what `states` needs from the store."""

    choices: dict[tuple[str, str], Choice]


def by_id(db: Connection) -> Records:
    records = Records({operation.id: operation for operation in operations.of_kind(db, "InstallEngine")})
    records.choices = engine_builds.every(db)
    return records


def _of_nodes(db: Connection, ids: list[str]) -> Records:
    found = operations.among(db, [install_ref(id, engine).id for id in ids for engine in ENGINES])
    records = Records({operation.id: operation for operation in found})
    records.choices = engine_builds.every(db, ids)
    return records


def _of_node(db: Connection, node: str) -> Records:
    return _of_nodes(db, [node])


def attempt_of(install: Operation | None) -> Attempt:
    return Attempt.model_validate((install and install.intent) or {})


def _wanted(config: ServerConfig, node: Node, engine: EngineName, records: Records) -> Wanted | None:
    """None for an engine that is not llmgw's to install there."""
    machine, have = node.machine, node.engines.get(engine)
    if not machine.serve or engine in machine.disabled_engines or (have and have.supplied):
        return None
    choice = records.choices.get((node.id, engine))
    settings = config.engines.get(engine, _NO_SETTINGS)
    wanted = _wishes[engine].of(node.id, engine, settings, machine, choice.build if choice else "auto")
    broken = machine.gpus and all(gpu.unusable for gpu in machine.gpus)
    could_fall_back = have and have.build not in (None, CPU) and builds.runs_on_cpu(engine)
    if broken and could_fall_back and not choice and not wanted.off:
        # Otherwise a fault of the GPUs would swap it for the CPU's build, and their repair swap it back.
        return Wanted()
    return wanted


def _lacking(node: Node, engine: str, wanted: Wanted | None) -> Target | None:
    target = wanted.target if wanted else None
    return None if target is None or builds.satisfies(node.engines.get(engine), target) else target


def _circumstances(config: ServerConfig, node: Node) -> str:
    machine = node.machine
    sources = (config.package_index, config.pytorch_index, config.github)
    return key_of(sources, machine.driver_version, machine.boot_id, machine.setup, machine.release)


def ensure(db: Connection, config: ServerConfig, node: Node, retry_after: float | None = None) -> None:
    """Starts, redirects and calls off the node's installs.

    One that failed starts again if its circumstances have changed, or after `retry_after` seconds, which
    double with each attempt. With 0, the attempts are counted afresh.
    """
    records = _of_node(db, node.id)
    for engine in ENGINES:
        if attempt := _next_attempt(config, node, engine, records, retry_after):
            operations.request(db, install_ref(node.id, engine), SYSTEM, attempt)


def _next_attempt(
    config: ServerConfig,
    node: Node,
    engine: EngineName,
    records: Records,
    retry_after: float | None,
    *,
    chosen: bool = False,
) -> Attempt | None:
    """None if the install is as it should be. One that an operator has `chosen` is tried whatever came before."""
    target = _lacking(node, engine, _wanted(config, node, engine, records))
    earlier = records.get(install_ref(node.id, engine).id)
    last, attempt = attempt_of(earlier), Attempt(target=target, circumstances=_circumstances(config, node))
    unchanged = (last.target, last.circumstances) == (target, attempt.circumstances)
    if earlier and earlier.state == "running":
        return None if last.target == target else attempt
    if target is None:
        return None
    if earlier and earlier.cancelled and last.target == target and not chosen:
        return None
    if earlier and earlier.state == "failed" and unchanged and not chosen:
        if last.unsupported or retry_after is None:
            return None
        if retry_after:
            due = earlier.updated_at + retry_after * 2 ** (last.number - 1)
            if last.number >= MOST_ATTEMPTS or time.time() < due:
                return None
            return attempt.model_copy(update={"number": last.number + 1})
    return attempt


def prepare_retry(db: Connection, config: ServerConfig, after: float = 0.0) -> Change[None]:
    """`ensure`, for each connected node that needs it."""
    records = by_id(db)
    due = [
        node.id
        for node in nodes.every(db)
        if node.presence == "here"
        and any(_next_attempt(config, node, each, records, after) for each in ENGINES)
    ]

    def retry(db: Connection) -> None:
        for id in due:
            if node := nodes.get(db, id):
                ensure(db, config, node, after)

    return retry


def choose(
    db: Connection, config: ServerConfig, author: str, ids: list[str], request: BuildRequest
) -> list[BuildChosen]:
    """Also tries again, at once, an install that has failed."""
    found, engine, build = nodes.among(db, ids), engine_named(request.engine), request.build.lower()
    chosen = [found.get(id) or nodes.require(db, id) for id in ids]
    if engine is None:
        raise BadInput(f"{request.engine!r} is not an engine; the engines are {', '.join(ENGINES)}")
    if build not in BUILDS[engine]:
        raise BadInput(f"{request.build!r} is not a build of {engine}; choose {', '.join(BUILDS[engine])}")
    records = _of_nodes(db, ids)
    for node in chosen if build != "auto" else ():
        if _wanted(config, node, engine, records) is None:
            why = _why_left_alone(node, engine)
            raise Refused(f"llmgw installs no {engine} on {node.id}: {why}; change its agent.yaml first")
    engine_builds.put(db, ids, engine, build, author)
    entries = [events.Entry(f"chose the build {build} of {engine} for {id}", [id]) for id in ids]
    events.record_many(db, author, entries)
    records.choices = engine_builds.every(db, ids)
    attempts = {
        node.id: attempt
        for node in chosen
        if (attempt := _next_attempt(config, node, engine, records, 0.0, chosen=True))
    }
    refs = [install_ref(id, engine) for id in attempts]
    operations.request_all(db, refs, author, list(attempts.values()))
    records.update({each.id: each for each in operations.among(db, [ref.id for ref in refs])})
    return [_chosen(node, engine, _view(config, node, engine, records)) for node in chosen]


def _why_left_alone(node: Node, engine: EngineName) -> str:
    if not node.machine.serve:
        return "it has `serve: false`"
    if engine in node.machine.disabled_engines:
        return f"{engine} is in its `disable_engines`"
    return f"it has a {engine} that the operator supplied"


def _chosen(node: Node, engine: EngineName, view: EngineView | None) -> BuildChosen:
    installing = view is not None and view.state == "installing"
    operation = install_ref(node.id, engine).id if installing else None
    connected = node.presence == "here"
    return BuildChosen(node=node.id, engine=engine, view=view, connected=connected, operation=operation)


def is_off(db: Connection, config: ServerConfig, node: Node, engine: EngineName) -> bool:
    wanted = _wanted(config, node, engine, _of_node(db, node.id))
    return bool(wanted and wanted.off)


def gpu_classes_wanted(db: Connection, config: ServerConfig, node: Node, engine: EngineName) -> list[str]:
    wanted = _wanted(config, node, engine, _of_node(db, node.id))
    return wanted.gpu_classes if wanted else []


def view_of(db: Connection, config: ServerConfig, node: Node, engine: EngineName) -> EngineView | None:
    return _view(config, node, engine, _of_node(db, node.id))


def _view(config: ServerConfig, node: Node, engine: EngineName, records: Records) -> EngineView | None:
    have, wanted = node.engines.get(engine), _wanted(config, node, engine, records)
    if wanted is None:
        if have is None:
            return None
        if have.problem:
            return EngineView(state="failed", detail=have.problem)
        detail = "supplied by the operator" if have.supplied else ""
        return EngineView(state="ready", version=have.version, build=have.build, detail=detail)
    fields: dict[str, object] = {"state": "ready", "detail": wanted.detail, "gpu_classes": []}
    if choice := records.choices.get((node.id, engine)):
        fields |= {"choice": choice.build, "chosen_by": choice.author}
    if target := _lacking(node, engine, wanted):
        install = records.get(install_ref(node.id, engine).id)
        attempt = attempt_of(install)
        if install is None or attempt.target != target or install.state == "done":
            fields |= {"state": "installing", "detail": "queued"}
        elif install.cancelled:
            # Like an engine that is turned off, unless an earlier version is there.
            fields |= {"state": "ready" if have else "unsupported", "detail": install.step}
        elif attempt.unsupported:
            fields |= {"state": "unsupported", "detail": attempt.unsupported}
        else:
            fields |= {"state": "failed" if install.state == "failed" else "installing"}
            fields |= {"detail": install.step}
        if fields["state"] == "installing" and have is None:
            fields["gpu_classes"] = wanted.gpu_classes
    elif wanted.target is None and wanted.detail:
        fields["state"] = "unsupported"
    if have and not wanted.off:
        classes = set(_abilities[engine].of(node.id, engine, have, node.machine)) - wanted.classes_off
        if wanted.target and not target and have.build:
            classes &= set(wanted.gpu_classes)
        if classes or builds.runs_on_cpu(engine):
            fields |= {"version": have.version, "build": have.build, "gpu_classes": sorted(classes)}
    return EngineView.model_validate(fields)


def states(config: ServerConfig, node: Node, installs: Records) -> dict[str, EngineView]:
    """`version` is the one in use, which an install that is under way or has failed leaves as it was."""
    return {engine: view for engine in ENGINES if (view := _view(config, node, engine, installs))}


def states_of_all(
    db: Connection, config: ServerConfig, every: list[Node]
) -> dict[str, dict[str, EngineView]]:
    records = by_id(db)
    found = {node.id: states(config, node, records) for node in every}
    for engine in ENGINES:
        _wishes[engine].keep_only(found)
        _abilities[engine].keep_only(found)
    return found
