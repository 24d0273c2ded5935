"""Asking the NVIDIA driver what GPUs there are."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llmgw.host.gpu_names import old_capability
from llmgw.host.nvidia_xml import VERSION, Card, Imitated, Reading, parse
from llmgw.host.probe import NoAnswer, Probe, TooSlow
from llmgw.util.files import read_system_file

PCI_DEVICES = Path("/sys/bus/pci/devices")
ACCEPT = "`sudo llmgw doctor --accept-gpus`"
_NO_DEVICES = 6
_REPAIR = "Run it by hand and read `dmesg | grep -i nvrm`. After a driver update, reboot"


@dataclass(frozen=True)
class Fault:
    """Says what is wrong with the GPUs or their driver, and how to fix it."""

    detail: str
    fix: str
    may_be_meant: bool = False
    """It is also what a machine looks like that is meant to run without GPUs."""
    spares_others: bool = False
    """It is one GPU's, and the machine's others can take new work."""

    def __str__(self) -> str:
        return f"{self.detail}. {self.fix}"


SILENT = Fault(
    "nvidia-smi has not answered yet", "If this lasts, run it by hand and read `dmesg | grep -i nvrm`"
)


def _on_pci_bus(devices: Path, pci_class: str) -> list[str]:
    """NVIDIA's devices of that class, less those that are set aside for virtual machines."""
    return sorted(
        device.name
        for device in devices.glob("*")
        if read_system_file(device / "vendor") == "0x10de"
        and read_system_file(device / "class").startswith(pci_class)
        and (device / "driver").resolve().name != "vfio-pci"
    )


def pci_gpus(devices: Path) -> list[str]:
    """Display and 3D controllers."""
    return _on_pci_bus(devices, "0x03")


def pci_switches(devices: Path) -> list[str]:
    """An NVSwitch shows as a bridge of the class `other`."""
    return _on_pci_bus(devices, "0x0680")


class Smi:
    """Runs nvidia-smi, and gives a reading or the fault that prevented one."""

    def __init__(self, program: Path | None, pci_devices: Path = PCI_DEVICES) -> None:
        self._program, self._pci_devices = program, pci_devices
        self.probe = Probe()
        self._capabilities: dict[str | None, str | None] = {}

    def _find(self) -> str | Path | None:
        # A unit's PATH lacks the place where WSL keeps it.
        path = f"{os.environ.get('PATH', os.defpath)}:/usr/lib/wsl/lib"
        return self._program or shutil.which("nvidia-smi", path=path)

    def reset(self, uuid: str, timeout: float) -> str | None:
        """Why the GPU was not reset, if it was not. The driver refuses while any process has it open."""
        try:
            answer = self.probe.run([self._find() or "nvidia-smi", "--gpu-reset", "-i", uuid], timeout)
        except NoAnswer as error:
            return f"nvidia-smi --gpu-reset {error}"
        return f"nvidia-smi --gpu-reset {answer.complaint}" if answer.status else None

    def read(self, timeout: float) -> Reading | Fault:
        if (program := self._find()) is None:
            return self._without_driver()
        try:
            answer = self.probe.run([program, "-q", "-x"], timeout)
            if answer.status:
                return self._failed(f"{program} {answer.complaint}", answer.status)
            reading = parse(answer.out)
        except TooSlow as error:
            return Fault(
                f"{program} {error}",
                "If it is only slow, `sudo nvidia-smi -pm 1` keeps the driver loaded. "
                "Otherwise read `dmesg | grep -i nvrm` and reboot",
            )
        except NoAnswer as error:
            return Fault(f"{program} {error}", "Install the NVIDIA driver, or correct --nvidia-smi")
        except Imitated as error:
            return Fault(f"{program} -q -x printed {error}", "End that process, which `nvidia-smi -q` lists")
        except ValueError as error:
            return Fault(f"{program} -q -x printed {error}", _REPAIR)
        if not reading.cards:
            return self._failed(f"{program} lists no GPU", _NO_DEVICES)
        if any(card.gpu.uuid not in self._capabilities for card in reading.cards):
            self._ask_capabilities(program, reading, timeout)
        return replace(reading, cards=[self._with_capability(card) for card in reading.cards])

    def _without_driver(self) -> Reading | Fault:
        if not (found := pci_gpus(self._pci_devices)):
            return Reading()
        return Fault(
            f"there is an NVIDIA GPU at PCI address {found[0]}, but no nvidia-smi",
            f"Install the NVIDIA driver, or give its path with --nvidia-smi. To do without GPUs, run {ACCEPT}",
            may_be_meant=True,
        )

    @staticmethod
    def _failed(detail: str, status: int) -> Fault:
        if status == _NO_DEVICES:
            return Fault(detail, f"{_REPAIR}. If it is meant to have none, run {ACCEPT}", may_be_meant=True)
        return Fault(detail, _REPAIR)

    def _ask_capabilities(self, program: str | Path, reading: Reading, timeout: float) -> None:
        with suppress(NoAnswer):
            query = [program, "--query-gpu=uuid,compute_cap", "--format=csv,noheader"]
            answer = self.probe.run(query, timeout)
            # Exit code 2 is a driver that has no such field, and need not be asked again.
            if answer.status in (0, 2):
                told = dict(re.findall(rf"^(GPU-\S+), *({VERSION})\s*$", answer.out, re.MULTILINE))
                self._capabilities = {card.gpu.uuid: told.get(card.gpu.uuid) for card in reading.cards}

    def _with_capability(self, card: Card) -> Card:
        capability = self._capabilities.get(card.gpu.uuid) or old_capability(card.gpu.gpu_class)
        return replace(card, gpu=replace(card.gpu, compute_capability=capability))
