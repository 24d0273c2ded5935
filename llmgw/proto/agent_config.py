"""`agent.yaml`, which `node add` makes for a node and sends to it. A relative path is relative to the file."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from llmgw.proto.base import Settings
from llmgw.proto.names import Device, EngineName, FabricName, Host, Labels, NodeId, ServerAddress
from llmgw.proto.paths import FilePath
from llmgw.proto.units import Power


def parse_fabric(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition(":")
    adapters = [adapter.strip() for adapter in listed.split(",") if adapter.strip()]
    if not adapters:
        raise ValueError(
            f"fabric {text!r} names no adapter; write NAME:mlx5_0,mlx5_1 (`llmgw doctor` lists the adapters)"
        )
    return name.strip(), adapters


def _fabrics_as_flags(value: object) -> object:
    listed = isinstance(value, list) and all(isinstance(each, str) for each in value)
    if not (listed and isinstance(value, list)):
        return value
    fabrics: dict[str, list[str]] = {}
    for name, adapters in map(parse_fabric, value):
        fabrics.setdefault(name, []).extend(adapters)
    return fabrics


Fabrics = Annotated[
    dict[FabricName, Annotated[list[Device], Field(min_length=1, max_length=64)]],
    BeforeValidator(_fabrics_as_flags),
]


class MachineSettings(Settings):
    """The part of `agent.yaml` that `node add` has flags for."""

    pki: FilePath | None = None
    mgmt_addr: Host | None = None
    """Where gateways reach this node's runners. Default: its address on the route to the server."""
    mgmt_if: Device | None = None
    labels: Labels = Field(default_factory=dict, max_length=256)
    fabrics: Fabrics = Field(default_factory=dict, max_length=64)
    """The adapters on each. Nodes that name the same fabric can share a replica."""
    serve: bool = True
    llamacpp_bin: FilePath | None = None
    vllm_bin: FilePath | None = None
    sglang_python: FilePath | None = None
    disable_engines: list[EngineName] = Field(default_factory=list)
    nvidia_smi: FilePath | None = None
    ib_root: FilePath | None = None
    node_exporter: bool = True

    @property
    def supplied_engines(self) -> dict[str, Path]:
        """Those that the operator installed, and that llmgw uses as they are."""
        programs = {"llamacpp": self.llamacpp_bin, "vllm": self.vllm_bin, "sglang": self.sglang_python}
        return {name: path for name, path in programs.items() if path and name not in self.disable_engines}


class AgentConfig(MachineSettings):
    node: NodeId
    servers: list[ServerAddress] = Field(min_length=1)
    data_dir: FilePath = Path("/var/lib/llmgw-agent")
    cache_dir: FilePath | None = None
    """Where fetched files are kept. A node on the server's machine can share the server's cache."""
    base_power: Power | None = None
    open_engine_ports: bool = False
    engine_user: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,31}$")
    """Whom engines run as when the agent is root. Default: $LLMGW_ENGINE_USER, else llmgw-engine."""

    @property
    def pki_dir(self) -> Path:
        return self.pki or self.data_dir / "pki"
