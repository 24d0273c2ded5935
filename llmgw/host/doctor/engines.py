"""The engines that the operator supplies, and the vLLM that the cluster would install."""

from functools import partial

from llmgw.engines.cuda import NoBuild
from llmgw.engines.vllm import builds as vllm
from llmgw.host.doctor.gpus import Survey
from llmgw.host.doctor.levels import ok, problem, warning
from llmgw.host.probe import Probe
from llmgw.host.supplied import FLAGS, try_out
from llmgw.proto.agent_config import MachineSettings
from llmgw.proto.doctor import Check
from llmgw.util.tasks import in_background

TIMEOUT = 5.0


def supplied(settings: MachineSettings) -> Check:
    programs = settings.supplied_engines
    trials = {
        name: in_background(partial(try_out, name, program, Probe(), TIMEOUT))
        for name, program in programs.items()
    }
    found = {name: trial.result() for name, trial in trials.items()}
    if broken := {name: engine.problem for name, engine in found.items() if engine.problem}:
        flags = " and ".join(FLAGS[name] for name in broken)
        return problem("engines", "; ".join(broken.values()), f"Repair the installation, or correct {flags}")
    parts = [f"{name} at {programs[name]}, version {engine.version}" for name, engine in found.items()]
    parts += [f"{name} is disabled" for name in settings.disable_engines]
    return ok("engines", "; ".join(parts) or "none is supplied; llmgw installs its own")


def vllm_fits(settings: MachineSettings, version: str | None, survey: Survey) -> Check:
    version, verdict = version or vllm.DEFAULT_VERSION, survey.verdict
    if "vllm" in settings.disable_engines or not settings.serve:
        return ok("vllm", "not wanted on this node")
    if "vllm" in settings.supplied_engines:
        return ok("vllm", "supplied, so llmgw installs none")
    if not verdict.gpus and verdict.faults:
        return warning("vllm", "cannot tell while the GPUs cannot be seen", "Mend the driver first")
    if not verdict.gpus:
        return ok("vllm", "not needed without a GPU")
    capabilities = [gpu.compute_capability for gpu in verdict.gpus if not gpu.unusable]
    build = vllm.choose(version, verdict.baseline.driver, capabilities)
    if isinstance(build, NoBuild):
        return warning("vllm", build.reason, build.fix)
    detail = f"{version} can run, in its {build.name} build"
    return warning("vllm", f"{detail}; {build.caveat}", build.fix) if build.fix else ok("vllm", detail)
