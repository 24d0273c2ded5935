"""What `llmgw doctor` is told, and what it finds."""

from typing import Literal

from pydantic import Field

from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.base import Message
from llmgw.proto.names import Device, FabricName, Sentence, Word


class Expectations(Message):
    """Tells the doctor what to check a machine against."""

    config: AgentConfig | None = None
    """The node's settings, as they are or as they are about to be."""
    clock_skew: float | None = None
    """This machine's clock less the server's, where the caller has measured it."""
    vllm_version: str | None = None
    needs_systemd: bool = True
    """False where the agent may be started by hand."""


class Check(Message):
    """The result of one of the doctor's checks."""

    name: Word
    level: Literal["ok", "warning", "problem"]
    detail: Sentence
    fix: Sentence | None = None


class DoctorGpu(Message):
    """One GPU, as the doctor lists it."""

    uuid: Word | None
    name: Word | None
    minor: int | None
    memory_mib: int | None
    power_limit_w: float | None


class FabricSuggestion(Message):
    """Active adapters that seem to be on one network."""

    name: FabricName
    adapters: list[Device] = Field(min_length=1, max_length=64)
    identity: Word | None
    """Equal on nodes whose adapters report the same fabric. None where they say too little to tell."""
    description: Sentence


class Findings(Message):
    """All that the doctor found on one machine."""

    checks: list[Check] = Field(max_length=256)
    gpus: list[DoctorGpu] = Field(default_factory=list, max_length=64)
    fabrics: list[FabricSuggestion] = Field(default_factory=list, max_length=64)
