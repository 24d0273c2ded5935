"""What the engines' command lines have in common."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from llmgw.proto.calls import ShardSpec

MOST_OF_WHAT_IS_FREE = 0.92

NO_MEDIA_URLS = ["--allowed-media-domains", "none.invalid"]
"""Or the engine fetches any URL in a prompt. No host has this name, and the same flag in `args` wins."""


@dataclass(frozen=True)
class Setting:
    """What the node adds to a shard's spec."""

    program: str
    weights: str
    home: str
    projector: str | None = None
    pooling: str | None = None
    """As in `Weights`, for a shared file that the server may not have seen."""
    lora_adapters: Mapping[str, str] = field(default_factory=dict)
    """The path of each, by the name that clients call it by."""
    gpus: Sequence[str] = ()
    """UUIDs."""
    gpu_size: int | None = None
    """Of the smallest. The host's memory for a GPU that has none of its own."""
    port: int | None = None
    """The first of a block of ports that is reserved on rank 0's node."""
    interface: str | None = None
    rdma_adapters: Sequence[str] = ()
    cuda_home: str | None = None
    """The install's own toolkit. An engine that the operator supplied has to find the node's."""

    @property
    def adapters_in_order(self) -> list[str]:
        """The LoRA adapters' paths, by their sorted names. A gateway counts them in the same order."""
        return [self.lora_adapters[name] for name in sorted(self.lora_adapters)]


@dataclass(frozen=True)
class Launch:
    """Says how to start and watch an engine's process. `RunnerSpec`, `Watch` and `GpuUse` explain the fields."""

    command: list[str]
    env: dict[str, str]
    counters: tuple[str, ...]
    cpu_is_work: bool = False
    probe_idle: bool = False
    by_index: bool = False
    share_of_free: tuple[str, int] | None = None
    alias: str | None = None


def base_env(setting: Setting) -> dict[str, str]:
    """Nothing of the agent's environment, which may hold tokens and proxies."""
    return {
        # Its own folder first, for the compilers and the ninja that kernels are built with.
        "PATH": f"{PurePath(setting.program).parent}:/usr/local/cuda/bin:/usr/local/bin:/usr/bin:/bin",
        "HOME": setting.home,
        "CUDA_VISIBLE_DEVICES": ",".join(setting.gpus),
    }


def torch_env(shard: ShardSpec, setting: Setting) -> dict[str, str]:
    offline = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "FLASHINFER_NO_DOWNLOAD")
    env = base_env(setting) | dict.fromkeys((*offline, "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"), "1")
    interface = setting.interface or "lo"
    env |= {
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PYTHONSAFEPATH": "1",
        # Its default is a name that anyone can guess, in /tmp.
        "TORCHINDUCTOR_CACHE_DIR": f"{setting.home}/.cache/torchinductor",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GLOO_SOCKET_IFNAME": interface,
        # Without the `=`, NCCL takes a name as a prefix, and mlx5_1 would match mlx5_10.
        "NCCL_SOCKET_IFNAME": f"={interface}",
    }
    if setting.cuda_home:
        env["CUDA_HOME"] = setting.cuda_home
    if shard.rendezvous:
        env["NCCL_IB_HCA"] = "=" + ",".join(setting.rdma_adapters)
    return env


def fraction(part: int, whole: int, at_most: float) -> str:
    """Rounded down, so that shares never add up to more than the GPU."""
    return f"{max(math.floor(min(part / max(whole, 1), at_most) * 10_000), 1) / 10_000:.4f}"
