from llmgw.agent.context import AgentContext
from llmgw.agent.installs import Install
from llmgw.agent.reports import observe
from llmgw.proto.agent_config import AgentConfig
from tests.support.nvidia import DRIVER, NvidiaSmi, gpus


def test_a_report_has_every_section_and_follows_the_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMGW_SETUP", "run-7")
    config = AgentConfig(
        node="n1",
        servers=["127.0.0.1"],
        data_dir=tmp_path,
        nvidia_smi=NvidiaSmi(tmp_path / "smi", gpus(2)).path,
        fabrics={"ib-a": ["mlx5_0"]},
        llamacpp_bin="/bin/true",
        disable_engines=["vllm"],
    )
    site = AgentContext(config)
    for engine in ("llamacpp", "vllm"):
        site.installs.prefix(engine, "1").mkdir(parents=True)
        site.installs.switch(engine, Install(version="1", prefix="1"))
    site.inventory.start()
    site.inventory.await_first_look(60)
    site.inventory.stop()
    report = observe(site)
    machine = report.machine
    assert [name for name, section in report if section is None] == ["slurm", "slurm_queue", "slurm_requeues"]
    assert (len(machine.gpus), len(report.load.gpus), report.health.problems) == (2, 2, [])
    assert (machine.driver_version, machine.cuda_version, machine.setup) == (DRIVER, "13.0", "run-7")
    assert (machine.fabrics, machine.disabled_engines, len(machine.boot_id)) == (["ib-a"], ["vllm"], 36)
    assert {name: engine.supplied for name, engine in report.engines.items()} == {"llamacpp": True}
