"""Reading the kernel's log, and what each Xid asks for."""

import os

import pytest

from llmgw.host import kernel_log, xids
from llmgw.host.kernel_log import KernelLog
from tests.support.nvidia import kernel_record

AT = "NVRM: Xid (PCI:0000:3b:00): "
REGISTERS = "(0x00000007 0x00000001 0x00000000 0x00000000)"
CHANGED = "154, GPU recovery action changed from 0x0 (None) to "


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        *(
            (f"{AT}{code}, pid=7, name=python3, Ch 00000008", None)
            for code in (13, 31, 43, 45, 63, 92, 94, 999)
        ),
        *(
            (f"{AT}{code}, pid='<unknown>', name=<unknown>, …", "reset")
            for code in (46, 48, 62, 64, 95, 119, 158)
        ),
        ("NVRM: Xid (0000:3b:00): 48, An uncorrectable double bit error", "reset"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:05): 95, pid=7, Uncontained: LTC TAG", "reset"),
        (f"{AT}79, GPU has fallen off the bus.", "reboot"),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", "reboot"),
        (
            "NVRM: The NVIDIA GPU 0000:3b:00.0 NVRM: (PCI ID: 10de:2330) has NVRM: fallen off the bus",
            "reboot",
        ),
        (f"{AT}74, pid=7, NVLink: fatal error detected on link 3(0x0, 0x0, 0x10000)", "reset"),
        (f"{AT}74, pid=7, NVLink: non-fatal error detected on link 3", None),
        (f"{AT}149, NETIR_INT  Fatal   XC0 i0 Link -1 {REGISTERS}", "reset"),
        (f"{AT}145, pid=7, name=Fatal XC0 i0 Li, RLW_RXPIPE Nonfatal XC0 i0 Link 13 {REGISTERS}", None),
        (f"{AT}{CHANGED}0x1 (PF FLR)", "reset"),
        (f"{AT}{CHANGED}0x2 (Node Reboot Required)", "reboot"),
        (f"{AT}{CHANGED}0x4 (Drain and Reset)", "reset"),
        (f"{AT}31, pid=7, name=x): 79, y, Ch 00000008", None),
    ],
)
def test_each_xid_has_its_remedy_and_its_gpu(line, remedy):
    found = xids.parse(line)
    assert (found.remedy, found.slot) == (remedy, xids.slot("00000000:3B:00.0"))


@pytest.mark.parametrize(
    "line",
    [f"audit: comm={AT}79, x", "NVRM: GPU at PCI:0000:3b:00: GPU-1234", "NVRM: Xid (PCI:[77]: segfault"],
)
def test_other_lines_are_no_xids(line):
    assert xids.parse(line) is None


def test_only_whole_records_of_the_kernels_own_are_read_from_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "log")
    log = KernelLog(tmp_path / "log")
    assert log.read() == []
    with (tmp_path / "log").open("wb", buffering=0) as pipe:
        pipe.write(kernel_record(1, "by a program", facility=1).encode())
        pipe.write(b"\xff junk\n4,2,9,-,caller=T1;one\\x0atwo\n SUBSYSTEM=pci\n4,3,9,-;ha")
        assert log.read() == [(2, "one two")]
        pipe.write(b"lf\n")
        assert log.read() == [(3, "half")]
    log.close()


def test_records_that_were_overwritten_do_not_end_the_reading(tmp_path, monkeypatch):
    (tmp_path / "log").write_text(kernel_record(9, "what is left"))
    real, errors = os.read, [BrokenPipeError()]

    def read(descriptor, size):
        if errors:
            raise errors.pop()
        return real(descriptor, size)

    log = KernelLog(tmp_path / "log")
    with monkeypatch.context() as patch:
        patch.setattr(kernel_log.os, "read", read)
        assert log.read() == [(9, "what is left")]
    log.close()
