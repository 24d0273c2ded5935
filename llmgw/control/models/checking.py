"""What `apply` does before it decides: it checks the models' settings, and pins their weights."""

import asyncio
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from llmgw.artifacts import weights as sources
from llmgw.config.server import ServerConfig
from llmgw.control.cache import needs
from llmgw.control.cluster import Cluster
from llmgw.control.planning import fleet
from llmgw.engines import checks
from llmgw.engines.estimate import estimate
from llmgw.engines.node_kinds import Hardware, hardware_of
from llmgw.engines.packages import CPU
from llmgw.proto.estimate import Estimate
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights
from llmgw.store import nodes
from llmgw.util.errors import BadInput, LlmgwError


class Checked(NamedTuple):
    """Models whose sources have been read, and that are ready to be stored."""

    hardware: Hardware
    models: list[tuple[ModelSpec, Weights | None, Estimate | None]]
    warnings: dict[str, list[str]]


async def check_all(
    cluster: Cluster, specs: list[ModelSpec], pins: Mapping[str, Weights] | None = None
) -> Checked:
    """The models in `pins` keep those weights, and their sources are not read."""
    checked = Checked(Hardware(), [], {spec.name: [] for spec in specs})
    if not specs:
        return checked
    hardware, versions = await cluster.store.read(_fleet_facts, cluster.config)
    for spec in specs:
        warn, pinned = checked.warnings[spec.name].append, (pins or {}).get(spec.name)
        checked.models.append(
            await asyncio.to_thread(_check, cluster, spec, hardware, versions, warn, pinned)
        )
    return checked._replace(hardware=hardware)


def _fleet_facts(db: Connection, config: ServerConfig) -> tuple[Hardware, checks.Versions]:
    versions = checks.Versions()
    for engine, settings in config.engines.items():
        if settings.version:
            versions.add(engine, settings.version, on_gpus=True)
    for node in nodes.every(db):
        for engine, installed in node.engines.items():
            on_gpus = bool(node.machine.gpus) and installed.build != CPU
            versions.add(engine, installed.version, on_gpus=on_gpus)
    return hardware_of(fleet.snapshot(db, config).nodes), versions


def _check(
    cluster: Cluster,
    spec: ModelSpec,
    hardware: Hardware,
    versions: checks.Versions,
    warn: Callable[[str], None],
    pinned: Weights | None,
) -> tuple[ModelSpec, Weights | None, Estimate | None]:
    """The model as it is to be stored, its pinned weights, and how it would run."""
    if spec.endpoints:
        return spec, None, None
    try:
        if spec.source is None:
            raise BadInput("it needs a `source`, such as hf:ORG/REPO")
        spec = checks.tidied(spec)
        checks.check_settings(spec, versions)
        weights = pinned or sources.pin_model(cluster.cache, spec, warn, lambda: needs.applied(cluster))
        checks.check_with_weights(spec, weights, hardware, versions)
        return spec, weights, estimate(spec, weights, hardware)
    except LlmgwError as error:
        error.args = (f"model {spec.name}: {error}",)
        raise
