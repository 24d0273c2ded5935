"""`agent.yaml`, which `node add` makes for a node and sends to it. A relative path is relative to the file."""

from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field

from llmgw.proto.base import Settings
from llmgw.proto.names import Device, EngineName, FabricName, Host, Labels, NodeId, ServerAddress
from llmgw.proto.paths import FilePath
from llmgw.proto.ports import PEER_PORT, RUNNER_PORTS, RunnerPorts
from llmgw.proto.units import Power


def _parse_fabric(text: str) -> tuple[str, list[str]]:
    name, _, listed = text.partition(":")
    adapters = [adapter.strip() for adapter in listed.split(",") if adapter.strip()]
    if not adapters:
        raise ValueError(
            f"fabric {text!r} names no adapter; write NAME:mlx5_0,mlx5_1 (`llmgw doctor` lists the adapters)"
        )
    return name.strip(), adapters


def _fabrics_as_flags(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        return value
    fabrics: dict[str, list[str]] = {}
    for name, adapters in map(_parse_fabric, value):
        fabrics.setdefault(name, []).extend(adapters)
    return fabrics


Fabrics = Annotated[
    dict[FabricName, Annotated[list[Device], Field(min_length=1, max_length=64)]],
    BeforeValidator(_fabrics_as_flags),
]


class MachineSettings(Settings):
    """The part of `agent.yaml` that `node add` has flags for."""

    pki: FilePath | None = None
    """The folder for the node's key and certificates. Default: `pki` in `data_dir`."""
    mgmt_addr: Host | None = None
    """The address at which gateways and servers reach this node's replicas. Default: that of `mgmt_if`, else its
    address on the route to the server."""
    mgmt_if: Device | None = None
    """The network interface whose address is used as `mgmt_addr`."""
    runner_ports: RunnerPorts = str(RUNNER_PORTS)
    """The TCP ports at which gateways and servers reach this node's replicas, one for each. They must lie outside
    61000-62999."""
    labels: Labels = Field(default_factory=dict, max_length=256)
    """The node's location, and anything for a profile's `selector`. Keys have up to 128 characters and values up to
    256. Labels from `ctl label` win over these."""
    fabrics: Fabrics = Field(default_factory=dict, max_length=64)
    """The adapters on each fabric, such as `{ib-a: [mlx5_0, mlx5_1]}`. Nodes that name the same fabric can share a
    replica."""
    serve: bool = True
    """`false` keeps engines and replicas off the node."""
    llamacpp_bin: FilePath | None = None
    """Your own `llama-server`. llmgw then installs no llama.cpp."""
    vllm_bin: FilePath | None = None
    """Your own `vllm`. It needs the node's C and C++ compiler, and `nvcc` in `/usr/local/cuda`."""
    sglang_python: FilePath | None = None
    """A Python that has your own SGLang, which needs the same compilers."""
    disable_engines: list[EngineName] = Field(default_factory=list)
    """Engines that the node neither installs nor runs."""
    nvidia_smi: FilePath | None = None
    """The path of `nvidia-smi`. Default: found on the machine."""
    ib_root: FilePath | None = None
    """Where the adapters are listed. Default: `/sys/class/infiniband`."""
    node_exporter: bool = True
    """Whether `node add` sets up Prometheus' node exporter, and the server lists it as a target."""

    @property
    def supplied_engines(self) -> dict[str, Path]:
        """Those that the operator installed, and that llmgw uses as they are."""
        programs = {"llamacpp": self.llamacpp_bin, "vllm": self.vllm_bin, "sglang": self.sglang_python}
        return {name: path for name, path in programs.items() if path and name not in self.disable_engines}


class AgentConfig(MachineSettings):
    """The contents of a node's agent.yaml."""

    node: NodeId
    """The node's id, as in its certificate: up to 63 letters, digits, dots, dashes and underscores."""
    servers: list[ServerAddress] = Field(min_length=1)
    """The addresses of the agent API, whose port defaults to 7443. The agent tries them in order, and then the
    other servers that it has been told of."""
    data_dir: FilePath = Path("/var/lib/llmgw-agent")
    """The folder for the node's records, engines, weights and logs."""
    cache_dir: FilePath | None = None
    """Where fetched files are kept. A node on the server's machine can share the server's cache, and then never
    cleans it. Default: `cache` in `data_dir`."""
    peer_port: int | None = Field(PEER_PORT, ge=1024, le=65535)
    """The TCP port at which other nodes fetch weights and packages from this one, or any free port if it is taken.
    With `null`, the node passes nothing on."""
    base_power: Power | None = None
    """What the machine draws with its GPUs idle."""
    kernel_log: FilePath | None = None
    """Where the GPUs' Xids are read. A file or a pipe must have the same format as the default. Default:
    `/dev/kmsg`."""
    open_engine_ports: bool = False
    """Leaves the engines' TCP ports open to everyone. They have no authentication, so use this only behind a
    firewall of your own."""
    engine_user: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_.-]{0,31}$")
    """Whom engines run as when the agent is root. Default: `LLMGW_ENGINE_USER`, else `llmgw-engine`."""

    @property
    def servers_file(self) -> Path:
        return self.data_dir / "servers.json"

    @property
    def proof_lock(self) -> Path:
        return self.data_dir / "proof.lock"

    @property
    def pki_dir(self) -> Path:
        return self.pki or self.data_dir / "pki"
