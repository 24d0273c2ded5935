"""Whether a node is fit to return: the doctor finds no problem, its GPUs are the same, and each computes."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llmgw.agent.context import AgentContext
from llmgw.artifacts import proof
from llmgw.engines.packages import CPU
from llmgw.host.doctor import examine
from llmgw.proto.doctor import Expectations
from llmgw.proto.files import OnTransfer, Transfer
from llmgw.proto.names import ENGINES
from llmgw.proto.reports import Gpu
from llmgw.proto.turns import Checked
from llmgw.util.errors import Refused
from llmgw.util.files import exclusive

AT_ONCE = 8


def check(context: AgentContext, uuids: list[str], tell: OnTransfer) -> Checked:
    findings = examine(Expectations(config=context.config, needs_systemd=False))
    problems = [f"{each.name}: {each.detail}" for each in findings.checks if each.level == "problem"]
    present = {gpu.uuid for gpu in findings.gpus}
    problems += [f"the GPU {uuid} is gone" for uuid in uuids if uuid not in present]
    if problems:
        return Checked(problems=[problem[:2000] for problem in problems])
    return _compute(context, [gpu for gpu in context.gpus if gpu.uuid and not gpu.unusable], tell)


def _compute(context: AgentContext, gpus: list[Gpu], tell: OnTransfer) -> Checked:
    if not gpus:
        return Checked()
    engines = _gpu_engines(context)
    if not engines:
        return Checked(notes=["nothing was computed on its GPUs, as llmgw has installed no engine for them"])

    def fault_of(gpu: Gpu) -> str:
        """In a node with several classes of GPU, an engine may run on only some."""
        faults = []
        for engine, prefix in engines.items():
            try:
                proof.computes(engine, prefix, gpu.uuid, f"computing on GPU {gpu.index}", tell)
                return ""
            except Refused as error:
                faults.append(str(error))
        return faults[0][:2000]

    waiting = Transfer(what="waiting for an engine's proof")
    with (
        exclusive(context.config.proof_lock, lambda: tell(waiting)),
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        return Checked(problems=[fault for fault in pool.map(fault_of, gpus) if fault])


def _gpu_engines(context: AgentContext) -> dict[str, Path]:
    """Their prefixes. llama.cpp, which is the quickest to start, comes first."""
    installs = context.installs.current()
    names = [name for name in ENGINES if name in installs and name not in context.config.disable_engines]
    return {
        name: context.installs.prefix(name, installs[name].prefix)
        for name in names
        if installs[name].build not in (None, CPU)
    }
