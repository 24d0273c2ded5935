"""A fresh reading of the GPUs, for activities that cannot go by the inventory's last poll."""

import threading

from llmgw.host.nvidia import Fault, Smi
from llmgw.host.nvidia_xml import Reading
from llmgw.proto.agent_config import AgentConfig

PATIENCE = 30.0


class GpuReader:
    """Runs nvidia-smi for one thread at a time, since `Smi` takes a run that is under way for one that hangs."""

    def __init__(self, config: AgentConfig) -> None:
        self._smi, self._turn = Smi(config.nvidia_smi), threading.Lock()

    def read(self) -> Reading | Fault:
        with self._turn:
            return self._smi.read(PATIENCE)
