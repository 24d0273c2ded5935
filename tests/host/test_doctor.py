import json
import socket
import subprocess
import sys

import pytest

from llmgw.config import yamlfile
from llmgw.host import systemd
from llmgw.host.doctor import examine
from llmgw.host.health import BaselineFile
from llmgw.host.nvidia import Smi
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.doctor import Expectations
from tests.support.nvidia import NvidiaSmi, gpus


@pytest.fixture
def smi(tmp_path):
    return NvidiaSmi(tmp_path / "smi", gpus(2))


@pytest.fixture
def settings(tmp_path, smi):
    (tmp_path / "ib").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as agent_api:
        yield {
            "node": "n1",
            "servers": [f"127.0.0.1:{agent_api.getsockname()[1]}"],
            "data_dir": str(tmp_path / "data"),
            "nvidia_smi": str(smi.path),
            "ib_root": str(tmp_path / "ib"),
        }


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def findings(settings, skew=0.0, **more):
    return examine(Expectations(config=AgentConfig(**settings | more), clock_skew=skew, needs_systemd=False))


def checks(*arguments, **more):
    found = {check.name: check for check in findings(*arguments, **more).checks}
    assert all(bool(check.fix) == (check.level != "ok") for check in found.values())
    return found


def adapter(root, name, layer="InfiniBand", state="4: ACTIVE", prefix="fe80:0000:0000:0000", sm_lid="0x1"):
    port = root / "ib" / name / "ports/1"
    (port / "gids").mkdir(parents=True)
    files = {"link_layer": layer, "state": state, "rate": "200 Gb/sec (4X HDR)", "sm_lid": sm_lid}
    for file, text in (files | {"gids/0": f"{prefix}:0002:c903:0000:0001"}).items():
        (port / file).write_text(f"{text}\n")


def doctor(*arguments, status=0):
    command = [sys.executable, "-m", "llmgw", "doctor", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stdout + done.stderr
    return done.stdout


def test_a_sound_machine_has_no_problem(settings):
    found = checks(settings)
    assert (
        " ".join(found)
        == "os systemd clock disk memory server runners ports gpus driver nvswitch adapters verbs engines vllm"
    )
    assert "problem" not in {check.level for check in found.values()}
    assert "127.0.0.1" in found["server"].detail and "cu13" in found["vllm"].detail


def test_onboarding_needs_systemd(settings, monkeypatch):
    monkeypatch.setattr(systemd, "booted", lambda: False)
    found = examine(Expectations(config=AgentConfig(**settings)))
    assert [check.name for check in found.checks if check.level == "problem"] == ["systemd"]


@pytest.mark.parametrize(("skew", "level"), [(-2, "ok"), (20, "warning"), (-600, "problem")])
def test_the_clock_is_judged_by_its_distance_from_the_servers(settings, skew, level):
    assert checks(settings, skew)["clock"].level == level


def test_one_server_out_of_reach_is_a_warning_and_all_a_problem(settings, closed_port):
    assert checks(settings, servers=[closed_port, *settings["servers"]])["server"].level == "warning"
    check = checks(settings, servers=[closed_port])["server"]
    assert (check.level, "refused" in check.detail) == ("problem", True)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("server", {"mgmt_if": "absent0"}),
        ("server", {"mgmt_addr": "192.0.2.1"}),
        ("adapters", {"fabrics": {"a": ["mlx5_7"]}}),
        ("engines", {"llamacpp_bin": "/bin/false"}),
        ("engines", {"sglang_python": sys.executable}),
        ("driver", {"nvidia_smi": "/absent/nvidia-smi"}),
        ("disk", {"data_dir": "/dev/null/data"}),
    ],
)
def test_a_setting_that_does_not_match_the_machine_is_a_problem(settings, name, setting):
    assert checks(settings, **setting)[name].level == "problem"


def test_a_gpu_that_vllm_cannot_use_is_only_a_warning(settings, smi):
    NvidiaSmi(smi.path, gpus(1, name="Tesla V100-PCIE-16GB"), driver="470.256.02")
    check = checks(settings)["vllm"]
    assert (check.level, "7.0" in check.detail) == ("warning", True)


def test_only_a_subnet_prefix_of_its_own_identifies_a_fabric(settings, tmp_path):
    adapter(tmp_path, "mlx5_0")
    adapter(tmp_path, "mlx5_10")
    adapter(tmp_path, "mlx5_2")
    adapter(tmp_path, "mlx5_3", prefix="fec0:0000:0000:0007")
    adapter(tmp_path, "mlx5_4", state="1: DOWN")
    adapter(tmp_path, "mlx5_5", layer="Ethernet", prefix="fd00:0000:0000:0001")
    assert [(each.name, each.adapters, each.identity) for each in findings(settings).fabrics] == [
        ("ib0", ["mlx5_0", "mlx5_2", "mlx5_10"], None),
        ("ib1", ["mlx5_3"], "infiniband/fec0:0000:0000:0007"),
        ("roce0", ["mlx5_5"], None),
    ]
    assert checks(settings, fabrics={"a": ["mlx5_4"]})["adapters"].level == "warning"


def test_the_command_prints_json_with_null_for_what_is_unknown(smi):
    smi.show(gpus(1, power_limit=None))
    assert json.loads(doctor("--nvidia-smi", smi.path, "--json"))["gpus"] == [
        {
            "uuid": smi.cards[0].uuid,
            "name": smi.cards[0].name,
            "minor": 0,
            "memory_mib": 81559,
            "power_limit_w": None,
        }
    ]
    smi.fail("\x1b[2JDriver/library version mismatch", 18)
    text = doctor("--nvidia-smi", smi.path, status=1)
    assert "version mismatch" in text and "Fix:" in text and "\x1b" not in text


def test_the_command_fails_for_a_missing_gpu_until_that_is_accepted(settings, smi, tmp_path):
    config = tmp_path / "agent.yaml"
    config.write_text(yamlfile.dump(settings))
    BaselineFile(tmp_path / "data").accept(Smi(smi.path).read(30), {})
    smi.show(smi.cards[:1])
    assert "has disappeared" in doctor("--config", config, status=1)
    assert len(json.loads(doctor("--config", config, "--accept-gpus", "--json"))["gpus"]) == 1
