"""libibverbs and its providers, without which NCCL falls back to TCP and reports no error."""

import sys

from llmgw.host.adapters import Port
from llmgw.host.doctor.levels import ok, warning
from llmgw.host.probe import NoAnswer, Probe
from llmgw.proto.doctor import Check

NAME = "verbs"
LIBRARY = "libibverbs.so.1"
TIMEOUT = 5.0
_NO_LIBRARY = 3
# NCCL finds its adapters in the same way. It runs in a process of its own, since a driver can hang it.
_LIST_DEVICES = f"""
import ctypes, sys
try:
    verbs = ctypes.CDLL(sys.argv[1])
except OSError:
    sys.exit({_NO_LIBRARY})
verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
verbs.ibv_get_device_name.restype = ctypes.c_char_p
count = ctypes.c_int()
devices = verbs.ibv_get_device_list(ctypes.byref(count))
for number in range(count.value if devices else 0):
    print(verbs.ibv_get_device_name(ctypes.c_void_p(devices[number])).decode())
"""
_INSTALL = "Run `sudo apt install libibverbs1 ibverbs-providers`, or `sudo dnf install libibverbs`"
_HARM = "so a replica on several nodes would silently use TCP"


def libibverbs(ports: list[Port]) -> Check:
    """It is never a problem, because a replica on one node does without."""
    adapters = list(dict.fromkeys(port.adapter for port in ports if port.usable))
    if not adapters:
        return ok(NAME, "no active InfiniBand or RoCE port, so libibverbs is not needed")
    by_hand = "See what `ibv_devices` prints"
    try:
        answer = Probe().run([sys.executable, "-I", "-S", "-c", _LIST_DEVICES, LIBRARY], TIMEOUT)
    except NoAnswer as error:
        return warning(NAME, f"libibverbs {error}", by_hand)
    if answer.status == _NO_LIBRARY:
        return warning(NAME, f"libibverbs is not installed, {_HARM}", _INSTALL)
    if answer.status:
        return warning(NAME, f"libibverbs {answer.complaint}", by_hand)
    if unseen := [adapter for adapter in adapters if adapter not in answer.out.split()]:
        return warning(
            NAME,
            f"libibverbs has no provider or device for {', '.join(unseen)}, {_HARM}",
            f"{_INSTALL}, and then `sudo modprobe ib_uverbs`",
        )
    return ok(NAME, f"libibverbs finds {', '.join(adapters)}")
