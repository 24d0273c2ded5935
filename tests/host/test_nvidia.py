from dataclasses import asdict

import pytest

from llmgw.host.gpu_names import gpu_class
from llmgw.host.nvidia import Fault, Smi
from llmgw.host.nvidia_xml import Reading, parse
from llmgw.proto.reports import Gpu
from tests.support.nvidia import NvidiaSmi, gpus, report

MIB = 2**20


@pytest.mark.parametrize("driver", ["418.87.01", "470.256.02", "535.183.01", "550.54.15", "595.58.03"])
def test_every_generation_of_driver_gives_the_same_inventory(tmp_path, driver):
    cards = gpus(2, name="Tesla T4", capability="7.5", memory=15360, power_limit=70, processes={7: 300})
    cards[0].ecc_volatile, cards[0].ecc_aggregate = 1, 4
    reading = Smi(NvidiaSmi(tmp_path / "smi", cards, driver).path).read(30)
    card = reading.cards[0]
    assert (reading.driver, len(reading.cards)) == (driver, 2)
    assert Gpu(**asdict(card.gpu)).model_dump(exclude_defaults=True) == {
        "index": 0,
        "minor": 1,
        "uuid": cards[0].uuid,
        "name": "Tesla T4",
        "gpu_class": "t4",
        "compute_capability": "7.5",
        "memory": 15360 * MIB,
        "power_limit": 70,
        "serial": cards[0].serial,
    }
    assert (card.power_draw, card.used_memory, card.processes) == (71.5, 300 * MIB, [(7, 300 * MIB)])
    assert card.ecc == {"volatile": 1, "aggregate": 4}


@pytest.mark.parametrize("absent", ["minor", "name", "memory", "power_limit", "uuid"])
def test_a_missing_value_costs_no_other(absent):
    gpu = parse(report(gpus(1, **{absent: None}))).cards[0].gpu
    fields = ["minor", "name", "memory", "power_limit", "uuid"]
    assert [name for name in fields if getattr(gpu, name) is None] == [absent]
    assert not gpu.unified_memory
    assert bool(gpu.unusable) == (absent == "uuid")


def test_a_gb10_has_unified_memory_and_a_gh200_its_own():
    (gb10,) = parse(report(gpus(1, name="NVIDIA GB10", memory=None, addressing="ATS"))).cards
    (gh200,) = parse(report(gpus(1, name="NVIDIA GH200 480GB", addressing="ATS"))).cards
    assert (gb10.gpu.unified_memory, gb10.gpu.memory, gb10.gpu.unusable) == (True, None, None)
    assert not gh200.gpu.unified_memory


def test_a_gpu_in_mig_mode_is_listed_whole_and_left_unused():
    (card,) = parse(report(gpus(1, mig=True))).cards
    assert card.gpu.memory == 81559 * MIB
    assert "MIG" in card.gpu.unusable


def test_neither_a_warning_nor_the_name_of_a_process_spoils_the_report():
    text = report(gpus(1, processes={7: 300})).replace("python", "a & <b>\x01\n")
    assert parse(f"WARNING: first\n{text}\nWARNING: last").cards[0].processes == [(7, 300 * MIB)]


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "NVIDIA H100 80GB HBM3": "h100",
        "NVIDIA H100 PCIe": "h100",
        "NVIDIA A100-SXM4-40GB": "a100",
        "Tesla V100-SXM2-32GB": "v100",
        "NVIDIA L40S": "l40s",
        "NVIDIA GeForce RTX 4090": "rtx4090",
        "NVIDIA GeForce RTX 4070 Ti SUPER": "rtx4070tisuper",
        "NVIDIA RTX A6000": "rtxa6000",
        "Quadro RTX 6000": "rtx6000",
        "NVIDIA RTX 6000 Ada Generation": "rtx6000ada",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition": "rtxpro6000",
        "NVIDIA TITAN V": "titanv",
        "NVIDIA GB10": "gb10",
        "": None,
    }.items(),
)
def test_a_class_is_the_short_name_of_the_model(name, expected):
    assert gpu_class(name) == expected


@pytest.mark.parametrize(
    "text", ["", report(gpus(2))[:-400], report([]), "<nvidia_smi_log><a></nvidia_smi_log>"]
)
def test_output_that_is_cut_short_or_empty_is_a_fault(tmp_path, text):
    smi = NvidiaSmi(tmp_path / "smi", [])
    smi.fail(text, status=0)
    assert isinstance(Smi(smi.path).read(30), Fault)


def test_without_nvidia_smi_only_a_gpu_on_the_bus_is_a_fault(tmp_path, monkeypatch):
    def plug(address, vendor, kind):
        (tmp_path / address).mkdir()
        (tmp_path / address / "vendor").write_text(f"{vendor}\n")
        (tmp_path / address / "class").write_text(f"{kind}\n")

    monkeypatch.setenv("PATH", str(tmp_path))
    plug("0000:01:00.0", "0x1a03", "0x030000")
    plug("0000:02:00.0", "0x10de", "0x060400")
    assert Smi(None, tmp_path).read(30) == Reading()
    plug("0000:03:00.0", "0x10de", "0x030200")
    assert "0000:03:00.0" in Smi(None, tmp_path).read(30).detail
    (tmp_path / "0000:03:00.0/driver").symlink_to("../drivers/vfio-pci")
    assert Smi(None, tmp_path).read(30) == Reading()
