"""Stand-ins for nvidia-smi and the kernel's log. The first is one POSIX sh script, because test hosts have no Python.

    smi = NvidiaSmi(tmp_path / "nvidia-smi", gpus(2))
    smi.fail()
    smi.show(gpus(2, mig=True))

For another machine, put the text of `script()`, `failing()` or `hanging()` in an executable file there.
"""

import shlex
from dataclasses import dataclass, field
from pathlib import Path

from llmgw.util.files import write_atomic

DRIVER = "580.95.05"
NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."

_RESET = (
    'echo "$3" >>"$0.resets"; cp -p "$0.reset" "$0.new" 2>/dev/null && exec mv "$0.new" "$0"; '
    'echo "The following GPUs could not be reset: In use by another client"; exit 255'
)


@dataclass
class FakeGpu:
    """None prints as N/A. Memory is in MiB."""

    uuid: str | None
    minor: int | None
    bus: str = "00000000:10:00.0"
    name: str | None = "NVIDIA H100 80GB HBM3"
    capability: str | None = "9.0"
    memory: int | None = 81559
    power_limit: float | None = 700
    power_draw: float | None = 71.5
    mig: bool = False
    addressing: str = "None"
    processes: dict[int, int | None] = field(default_factory=dict)
    """Memory by pid."""
    process_name: str = "python"
    unlisted_memory: int = 0
    ecc_volatile: int | None = 0
    ecc_aggregate: int | None = 0
    fabric_state: str | None = None
    fabric_status: str | None = None
    serial: str | None = "1650000000000"
    recovery_action: str = "None"
    remap_pending: bool | str = False
    remap_failure: bool | str = False
    """A text is printed as it is."""


def gpus(count, *, machine=0, **fields):
    """Their minors run backwards, so that a test notices one that is taken for the index."""
    made = [
        {
            "uuid": f"GPU-{machine:08x}-0000-4000-8000-{n:012x}",
            "serial": f"165{machine:06}{n:04}",
            "minor": count - 1 - n,
            "bus": f"00000000:{16 + n:02X}:00.0",
        }
        for n in range(count)
    ]
    return [FakeGpu(**(each | fields)) for each in made]


def _tags(**children):
    return "".join(f"<{tag}>{'N/A' if text is None else text}</{tag}>\n" for tag, text in children.items())


def _mib(amount):
    return None if amount is None else f"{amount} MiB"


def _watts(amount):
    return None if amount is None else f"{amount:.2f} W"


def _ecc(count, major):
    zero = None if count is None else 0
    if major < 450:
        return _tags(single_bit=_tags(total=7), double_bit=_tags(device_memory=count, total=count))
    sram = (
        ["sram_uncorrectable_parity", "sram_uncorrectable_secded"] if major >= 550 else ["sram_uncorrectable"]
    )
    return _tags(**dict.fromkeys(sram, zero), dram_correctable=7, dram_uncorrectable=count)


def _power(gpu, major):
    draw, limit = _watts(gpu.power_draw), _watts(gpu.power_limit)
    if major < 535:
        return _tags(power_readings=_tags(power_draw=draw, power_limit=limit, enforced_power_limit=limit))
    draws = {"average_power_draw": None, "instant_power_draw": draw} if major >= 570 else {"power_draw": draw}
    return _tags(
        gpu_power_readings=_tags(**draws, current_power_limit=limit),
        module_power_readings=_tags(power_draw="999.00 W", current_power_limit="1000.00 W"),
    )


def _gpu(gpu, major):
    used = gpu.unlisted_memory + sum(size or 0 for size in gpu.processes.values())
    processes = (
        _tags(process_info=_tags(pid=pid, type="C", process_name=gpu.process_name, used_memory=_mib(size)))
        for pid, size in gpu.processes.items()
    )
    body = _tags(product_name=gpu.name)
    if major >= 525:
        body += _tags(fabric=_tags(state=gpu.fabric_state, status=gpu.fabric_status))
    if major >= 570:
        body += _tags(gpu_recovery_action=gpu.recovery_action)
    pending, failure = (
        {True: "Yes", False: "No"}.get(each, each) for each in (gpu.remap_pending, gpu.remap_failure)
    )
    if major >= 450:
        body += _tags(remapped_rows=_tags(remapped_row_pending=pending, remapped_row_failure=failure))
    else:
        body += _tags(retired_pages=_tags(pending_retirement=pending))
    if major >= 535:
        body += _tags(addressing_mode=gpu.addressing)
    if major >= 450:
        slices = _tags(mig_device=_tags(fb_memory_usage=_tags(total="9984 MiB", used="12 MiB")))
        body += _tags(
            mig_mode=_tags(current_mig="Enabled" if gpu.mig else "Disabled"),
            mig_devices=slices if gpu.mig else "None",
        )
    body += _tags(
        serial=gpu.serial,
        uuid=gpu.uuid,
        minor_number=gpu.minor,
        fb_memory_usage=_tags(total=_mib(gpu.memory), used=gpu.memory and _mib(used)),
        compute_mode="Default",
        ecc_errors=_tags(volatile=_ecc(gpu.ecc_volatile, major), aggregate=_ecc(gpu.ecc_aggregate, major)),
    )
    body += _power(gpu, major) + _tags(processes="".join(processes))
    return f'<gpu id="{gpu.bus}">\n{body}</gpu>\n'


def report(cards, driver=DRIVER):
    """`nvidia-smi -q -x`, with the element names of that driver's generation."""
    major = int(driver.partition(".")[0])
    cuda = "13.0" if major >= 580 else "12.2" if major >= 525 else "11.0" if major >= 450 else "10.1"
    head = _tags(driver_version=driver, cuda_version=cuda, attached_gpus=len(cards))
    return (
        '<?xml version="1.0" ?>\n<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device.dtd">\n'
        f"<nvidia_smi_log>\n{head}{''.join(_gpu(card, major) for card in cards)}</nvidia_smi_log>"
    )


def _say(text):
    return f"printf '%s\\n' {shlex.quote(text)}"


def script(cards, driver=DRIVER):
    """A reset is noted in `.resets` beside it. It works only if there is a script `.reset` to turn into."""
    if not cards:
        return failing("No devices were found", 6)
    refusal = _say("Field is not a valid field to query.") + "; exit 2"
    capabilities = _say("\n".join(f"{card.uuid}, {card.capability or '[N/A]'}" for card in cards))
    return (
        '#!/bin/sh\ncase "$*" in\n'
        f"'-q -x') {_say(report(cards, driver))} ;;\n"
        "'--query-gpu=uuid,compute_cap --format=csv,noheader') "
        f"{capabilities if int(driver.partition('.')[0]) >= 510 else refusal} ;;\n"
        f'"--gpu-reset -i "*) {_RESET} ;;\n'
        f"*) {refusal} ;;\nesac\n"
    )


def failing(message=NO_DRIVER, status=9):
    return f"#!/bin/sh\n{_say(message)}\nexit {status}\n"


def hanging():
    """Notes each run's pid beside itself. It ends by itself in the end, in case its caller was killed."""
    return '#!/bin/sh\necho $$ >>"$0.pids"\nexec sleep 120\n'


class NvidiaSmi:
    def __init__(self, path, cards, driver=DRIVER):
        self.path, self.cards, self.driver = Path(path), cards, driver
        self.recover()

    def _become(self, text):
        write_atomic(self.path, text, 0o755)

    def show(self, cards):
        self.cards = cards
        self.recover()

    def recover(self):
        self._become(script(self.cards, self.driver))

    def fail(self, message=NO_DRIVER, status=9):
        self._become(failing(message, status))

    def hang(self):
        self._become(hanging())

    def after_a_reset(self, cards):
        write_atomic(Path(f"{self.path}.reset"), script(cards, self.driver), 0o755)

    @property
    def resets(self):
        file = Path(f"{self.path}.resets")
        return file.read_text().split() if file.exists() else []

    @property
    def hung_pids(self):
        file = Path(f"{self.path}.pids")
        return [int(pid) for pid in file.read_text().split()] if file.exists() else []


def xid(gpu, code, words="pid=4242, name=python3, Ch 00000008"):
    return f"NVRM: Xid (PCI:{gpu.bus[4:-2].lower()}): {code}, {words}"


def kernel_record(number, text, facility=0):
    return f"{facility * 8 + 4},{number},{number * 1000},-;{text}\n"


class KernelLog:
    """A file in the format of /dev/kmsg, for an agent's `kernel_log`."""

    def __init__(self, path):
        self.path, self._number = Path(path), 0
        self.path.touch()

    def write(self, text, facility=0):
        self._number += 1
        with self.path.open("a") as file:
            file.write(kernel_record(self._number, text, facility))
