"""Doctor's checks of Fabric Manager and libibverbs."""

import shutil
import subprocess
from contextlib import ExitStack

import pytest

from llmgw.host import nvidia
from llmgw.host.adapters import Port
from llmgw.host.doctor import nvswitch, verbs
from llmgw.host.nvidia_xml import parse
from tests.support.nvidia import DRIVER, gpus, report

OLDER = "575.57.08"


@pytest.mark.parametrize(
    ("switches", "state", "installed", "running", "level", "words"),
    [
        (False, None, None, False, "ok", "not needed"),
        (True, None, DRIVER, True, "ok", "is running"),
        (True, None, None, False, "problem", f"Install Fabric Manager {DRIVER}"),
        (True, None, DRIVER, False, "problem", "systemctl enable --now"),
        (True, "In Progress", OLDER, False, "problem", f"is {OLDER} and the driver is {DRIVER}"),
        (True, "In Progress", DRIVER, True, "problem", "fabric state is In Progress"),
        (True, "Completed/Success", OLDER, True, "warning", "after the next reboot"),
        (True, "Completed/Success", DRIVER, False, "warning", "not running"),
        (True, "Completed/Insufficient Resources", DRIVER, True, "problem", "Insufficient Resources"),
        (False, "Not Started", None, False, "problem", "error 802"),
        (False, "Completed/Success", None, False, "ok", "have joined"),
    ],
)
def test_fabric_manager_must_run_in_the_drivers_version(
    tmp_path, monkeypatch, switches, state, installed, running, level, words
):
    (device := tmp_path / "pci/0000:07:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text("0x068000\n" if switches else "0x060400\n")
    monkeypatch.setattr(nvidia, "PCI_DEVICES", device.parent)
    # A name of its own, so that neither this machine's nor another test's is found.
    monkeypatch.setattr(nvswitch, "PROGRAM", name := f"{abs(hash(tmp_path))}-fabricmanager")
    daemon = tmp_path / "pci" / name
    daemon.symlink_to(shutil.which("sh"))
    monkeypatch.setenv("PATH", str(tmp_path))
    if installed:
        (tmp_path / name).write_text(f"#!/bin/sh\necho 'Fabric Manager version is : {installed}'\n")
        (tmp_path / name).chmod(0o755)
    state, _, status = (state or "").partition("/")
    reading = parse(report(gpus(2, fabric_state=state or None, fabric_status=status or None)))
    with ExitStack() as stack:
        if running:
            stack.enter_context(subprocess.Popen([daemon, "-c", "read line"], stdin=subprocess.PIPE))
        check = nvswitch.fabric_manager(reading)
    assert (check.level, words in f"{check.detail} {check.fix}") == (level, True), check


def port(adapter, active=True):
    return Port(adapter, "InfiniBand", active, "", None, "")


def test_libibverbs_is_needed_only_with_an_active_port(monkeypatch):
    monkeypatch.setattr(verbs, "LIBRARY", "libabsent.so.1")
    assert verbs.libibverbs([port("mlx5_0", active=False)]).level == "ok"
    check = verbs.libibverbs([port("mlx5_0")])
    assert (check.level, "not installed" in check.detail) == ("warning", True)
    assert "libibverbs1 ibverbs-providers" in check.fix


def test_libibverbs_must_find_every_adapter(tmp_path, monkeypatch):
    source = """
        static void *devices[] = {"mlx5_0", "mlx5_10", 0};
        void **ibv_get_device_list(int *count) { *count = 2; return devices; }
        const char *ibv_get_device_name(void *device) { return device; }
    """
    library = tmp_path / "libibverbs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    monkeypatch.setattr(verbs, "LIBRARY", str(library))
    assert verbs.libibverbs([port("mlx5_0"), port("mlx5_10")]).level == "ok"
    check = verbs.libibverbs([port("mlx5_0"), port("mlx5_1")])
    assert (check.level, "no provider or device for mlx5_1," in check.detail) == ("warning", True)
