"""Whether this machine is fit to be a node. It changes nothing."""

from llmgw.host.adapters import read_ports, suggest_fabrics
from llmgw.host.doctor import engines, gpus, network, nvswitch, system, verbs
from llmgw.proto.agent_config import AgentConfig, MachineSettings
from llmgw.proto.doctor import Expectations, Findings
from llmgw.util.tasks import in_background


def examine(expectations: Expectations, settings: MachineSettings | None = None) -> Findings:
    """`settings` stand in for those of `expectations.config`, which a machine that is no node lacks."""
    config = expectations.config
    settings = settings or config or MachineSettings()
    data_dir = config.data_dir if config else AgentConfig.model_fields["data_dir"].default
    # Each of these may have to wait, so they wait side by side.
    clock = in_background(lambda: system.clock(expectations.clock_skew))
    server = in_background(lambda: network.server(settings, config.servers if config else []))
    supplied = in_background(lambda: engines.supplied(settings))
    survey = gpus.survey(settings, config.data_dir if config else None)
    ports = read_ports(settings.ib_root)
    fabrics = suggest_fabrics(ports)
    rdma = in_background(lambda: verbs.libibverbs(ports))
    checks = [
        system.operating_system(),
        system.init(expectations.needs_systemd),
        clock.result(),
        system.disk(data_dir),
        system.memory(),
        server.result(),
        network.runner_ports(settings, data_dir),
        network.engine_ports(bool(config and config.open_engine_ports)),
        gpus.gpus(survey),
        gpus.driver(survey),
        nvswitch.fabric_manager(survey.reading),
        network.adapters(settings, ports, fabrics),
        rdma.result(),
        supplied.result(),
        engines.vllm_fits(settings, expectations.vllm_version, survey),
    ]
    return Findings(checks=checks, gpus=[gpus.listed(gpu) for gpu in survey.verdict.gpus], fabrics=fabrics)
