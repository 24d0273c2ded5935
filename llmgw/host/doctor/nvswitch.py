"""Fabric Manager, without which CUDA cannot start on a machine with NVSwitches although nvidia-smi looks fine."""

import re
from contextlib import suppress

import psutil

from llmgw.host import nvidia
from llmgw.host.doctor.levels import ok, problem, warning
from llmgw.host.nvidia import Fault
from llmgw.host.nvidia_xml import VERSION, Reading
from llmgw.host.probe import NoAnswer, Probe
from llmgw.proto.doctor import Check

NAME = "nvswitch"
PROGRAM = "nv-fabricmanager"
TIMEOUT = 5.0
_START = "`sudo systemctl enable --now nvidia-fabricmanager`"
_READ_ITS_LOG = "Read `journalctl -u nvidia-fabricmanager` and /var/log/fabricmanager.log, and restart it"


def _installed_version() -> str | None:
    with suppress(NoAnswer):
        if found := re.search(VERSION, Probe().run([PROGRAM, "--version"], TIMEOUT).out):
            return found[0]
    return None


def _runs() -> bool:
    # The kernel keeps 15 characters of a name.
    return any((each.info["name"] or "").startswith(PROGRAM[:15]) for each in psutil.process_iter(["name"]))


def fabric_manager(reading: Reading | Fault) -> Check:
    """An A100 shows no fabric state and a B200's switches are not on the PCI bus, so either sign counts."""
    if isinstance(reading, Fault):
        return ok(NAME, "not checked while the GPUs cannot be seen")
    switches = bool(reading.cards and nvidia.pci_switches(nvidia.PCI_DEVICES))
    in_fabric = [card for card in reading.cards if card.fabric_state]
    if not switches and not in_fabric:
        return ok(NAME, "no NVSwitch, so Fabric Manager is not needed")
    waiting = [card for card in in_fabric if card.fabric_state != "Completed"]
    version, running, driver = _installed_version(), _runs(), reading.driver
    works = not waiting and (bool(in_fabric) or running)
    level = warning if works else problem
    harm = "CUDA will not start after the next reboot" if works else "CUDA cannot start (error 802)"
    install = (
        f"Install Fabric Manager {driver or 'of the same version'}, exactly the driver's, and run {_START}"
    )
    if version and driver and version != driver:
        return level(NAME, f"Fabric Manager is {version} and the driver is {driver}, so {harm}", install)
    # With no switch of its own, a machine may have its fabric managed by its rack or its hypervisor.
    if not running and (switches or waiting):
        if version:
            return level(NAME, f"Fabric Manager is not running, so {harm}", f"Run {_START}")
        return level(NAME, f"Fabric Manager is not installed, so {harm}", install)
    if waiting:
        state = f"GPU {waiting[0].gpu.index}'s fabric state is {waiting[0].fabric_state}"
        return problem(NAME, f"Fabric Manager runs, but {state}, so {harm}", _READ_ITS_LOG)
    if failed := [card for card in in_fabric if card.fabric_error]:
        detail = f"GPU {failed[0].gpu.index} did not join the NVSwitch fabric: {failed[0].fabric_error}"
        return (problem if switches else warning)(NAME, detail, _READ_ITS_LOG)
    return ok(NAME, "Fabric Manager is running" if running else "the GPUs have joined their fabric")
