"""The GPUs and their driver."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from llmgw.host.doctor.levels import ok, problem, warning
from llmgw.host.health import Baseline, BaselineFile, Verdict, judge
from llmgw.host.nvidia import Fault, Smi
from llmgw.host.nvidia_xml import Reading
from llmgw.proto.agent_config import MachineSettings
from llmgw.proto.doctor import Check, DoctorGpu
from llmgw.proto.reports import Gpu
from llmgw.util.readable import format_size

TIMEOUT = 10.0


@dataclass(frozen=True)
class Survey:
    """What the driver says of the GPUs and how that compares with the record, for the doctor's checks."""

    reading: Reading | Fault
    verdict: Verdict
    closed_dir: Path | None = None
    """The data directory, where this user may not look into it."""


def survey(settings: MachineSettings, data_dir: Path | None) -> Survey:
    reading = Smi(settings.nvidia_smi).read(TIMEOUT)
    if data_dir and os.access(data_dir, os.X_OK):
        return Survey(reading, BaselineFile(data_dir).compare(reading))
    closed = data_dir if data_dir and os.access(data_dir, os.F_OK) else None
    return Survey(reading, judge(Baseline(), reading), closed)


def listed(gpu: Gpu) -> DoctorGpu:
    mib = gpu.memory // 2**20 if gpu.memory else None
    return DoctorGpu(
        uuid=gpu.uuid, name=gpu.name, minor=gpu.minor, memory_mib=mib, power_limit_w=gpu.power_limit
    )


def _kind(gpu: Gpu) -> str:
    size = format_size(gpu.memory) if gpu.memory else "memory unknown"
    memory = "unified memory, counted as the host's" if gpu.unified_memory else size
    return f"{gpu.name or 'unnamed GPU'} (class {gpu.gpu_class or 'unknown'}, {memory})"


def gpus(survey: Survey) -> Check:
    verdict = survey.verdict
    if verdict.faults:
        fixes = dict.fromkeys(fault.fix for fault in verdict.faults)
        return problem("gpus", "; ".join(fault.detail for fault in verdict.faults), ". ".join(fixes))
    kinds = ", ".join(f"{count} x {kind}" for kind, count in Counter(map(_kind, verdict.gpus)).items())
    unused = [f"GPU {gpu.index} is left unused: {gpu.unusable}" for gpu in verdict.gpus if gpu.unusable]
    notes = dict.fromkeys(unused, "Change that if llmgw should use the GPU")
    for index, card in verdict.cards.items():
        if count := card.ecc.get("volatile"):
            note = f"GPU {index} has had {count} uncorrectable ECC errors since the driver was loaded"
            notes[note] = "Reset the GPU or reboot, so that the bad memory is retired"
    if survey.closed_dir:
        notes[f"not compared with the record in {survey.closed_dir}"] = "Run it with sudo"
    detail = "; ".join([kinds or "no NVIDIA GPU; models run on the CPU", *notes])
    return warning("gpus", detail, ". ".join(dict.fromkeys(notes.values()))) if notes else ok("gpus", detail)


def driver(survey: Survey) -> Check:
    reading = survey.reading
    if isinstance(reading, Fault) and reading in survey.verdict.faults:
        return problem("driver", reading.detail, reading.fix)
    if isinstance(reading, Fault) or not reading.cards:
        return ok("driver", "none is needed")
    if reading.driver is None:
        return warning("driver", "nvidia-smi names no version", "Check that `nvidia-smi -q` shows one")
    detail = reading.driver + (f", for CUDA up to {reading.cuda}" if reading.cuda else "")
    if int(reading.driver.partition(".")[0]) < 525:
        return warning("driver", f"{detail}; CUDA 12 needs 525", "Upgrade the NVIDIA driver")
    return ok("driver", detail)
