"""Which version and build of an engine a node should have, and which of its GPUs that serves."""

from collections import defaultdict
from dataclasses import dataclass, field

from llmgw.config.server import EngineSettings
from llmgw.engines.cuda import Build, NoBuild
from llmgw.engines.packages import CPU
from llmgw.engines.registry import ENGINES
from llmgw.proto.installs import Target
from llmgw.proto.names import BUILDS
from llmgw.proto.reports import InstalledEngine, Machine


@dataclass(frozen=True)
class Wanted:
    """Says which build of an engine a node should have, or why it gets none."""

    target: Target | None = None
    gpu_classes: list[str] = field(default_factory=list)
    """Those that the target serves. A GPU of no known class is in the class with the empty name."""
    detail: str = ""
    """Why there is no target, or what the operator should know about it."""
    off: bool = False
    """The operator wants none."""
    classes_off: frozenset[str] = frozenset()


def version_of(engine: str, build: str, named: str | None) -> str:
    return named or ENGINES[engine].builds.default_version(build)


def runs_on_cpu(engine: str) -> bool:
    return CPU in ENGINES[engine].builds.PUBLISHED


def _classes(machine: Machine) -> dict[str, list[str | None]]:
    """The compute capability of each usable GPU, by class. The class with the most GPUs comes first."""
    found = defaultdict(list)
    usable = [gpu for gpu in machine.gpus if not gpu.unusable]
    # A node whose GPUs all wait for a repair keeps the builds for them.
    for gpu in usable or [gpu for gpu in machine.gpus if gpu.fault]:
        found[(gpu.gpu_class or "").lower()].append(gpu.compute_capability)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), item[0])))


def wanted(engine: str, settings: EngineSettings, machine: Machine, choice: str = "auto") -> Wanted:
    """`choice` is the node's own, which wins over `settings`.

    A node has one install of an engine. Its classes join it in turn, each if it asks for the same and
    one build runs on them all.
    """
    if choice == "none":
        return Wanted(off=True, detail="turned off for this node")
    classes, overrides = _classes(machine), settings.by_gpu_class
    off = {name for name in classes if overrides.get(name, settings.build) == "none"}
    if off == set(classes):
        if choice == "auto" and (classes or settings.build == "none"):
            return Wanted(off=True, detail=f"turned off by engines.{engine} in server.yaml")
        off = set()

    def asked(name: str) -> tuple[str | None, str]:
        override = overrides.get(name, settings.build)
        if override in BUILDS[engine]:
            version, build = settings.version, override
        else:
            version, build = override, settings.build
        build = build if choice == "auto" else choice
        return version, "auto" if build == "none" else build

    def choose(version: str | None, build: str, names: list[str]) -> Build | NoBuild:
        capabilities = [each for name in names for each in classes[name]]
        return ENGINES[engine].builds.choose(
            version_of(engine, build, version), machine.driver_version, capabilities, build
        )

    def target(version: str | None, build: str) -> Target:
        fields = {"engine": engine, "version": version_of(engine, build, version), "build": build}
        return Target.model_validate(fields | {"platform": machine.platform, "glibc": machine.glibc})

    served: list[str] = []
    remarks: list[str] = []
    chosen: Build | None = None
    candidates = [name for name in classes if name not in off]
    for name in candidates:
        if served and asked(name) != asked(served[0]):
            remarks.append(f"not for {name}: server.yaml gives it another version or build than {served[0]}")
        elif isinstance(result := choose(*asked(name), [*served, name]), Build):
            served, chosen = [*served, name], result
        elif asked(name)[1] != CPU:
            remarks.append(f"not for {name}: {result}" if len(classes) > 1 else str(result))
    if chosen:
        if chosen.caveat:
            remarks.append(chosen.caveat)
        made = target(asked(served[0])[0], chosen.name)
        return Wanted(made, sorted(served), "; ".join(remarks), classes_off=frozenset(off))
    version, build = asked(candidates[0] if candidates else "")
    # A CUDA build that is asked for everywhere says nothing of the nodes that have no GPU.
    if runs_on_cpu(engine) and (build in ("auto", CPU) or (not classes and choice == "auto")):
        return Wanted(target(version, CPU), [], "; ".join(remarks), classes_off=frozenset(off))
    return Wanted(detail="; ".join(remarks) or str(choose(version, build, [])), classes_off=frozenset(off))


def satisfies(have: InstalledEngine | None, target: Target) -> bool:
    return (
        have is not None
        and target.version in (have.version, have.asked)
        and have.build in (None, target.build)
    )


def runs_on(engine: str, have: InstalledEngine, machine: Machine) -> list[str]:
    """The GPU classes that an install can use with the driver that the machine has now."""
    return sorted(
        name
        for name, capabilities in _classes(machine).items()
        if have.build is None
        or isinstance(
            ENGINES[engine].builds.choose(have.version, machine.driver_version, capabilities, have.build),
            Build,
        )
    )
