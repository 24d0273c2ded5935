"""Test hosts that reboot themselves. systemd-nspawn then only ends, and something has to start it again."""

import threading
from collections import Counter
from contextlib import contextmanager, nullcontext

REBOOT = 133
"""systemd-nspawn's exit status."""


class Firmware:
    def __init__(self):
        self.boots = Counter()
        """How often each host has asked for a reboot, by its name."""
        self.stay_off = set()
        """The names of hosts that do not come back."""


@contextmanager
def firmware_of(hosts, lock_of=lambda _: nullcontext()):
    """Whoever else switches a host on and off meanwhile holds its lock for that."""
    firmware, stop = Firmware(), threading.Event()

    def watch(host):
        while not stop.wait(0.05):
            with lock_of(host):
                if host._keeper and host._keeper.poll() == REBOOT:
                    firmware.boots[host.name] += 1
                    host.halt(orderly=False)
                    if host.name not in firmware.stay_off:
                        host.start(wait_for_ssh=False)

    threads = [threading.Thread(target=watch, args=(host,), daemon=True) for host in hosts]
    for each in threads:
        each.start()
    try:
        yield firmware
    finally:
        stop.set()
        for each in threads:
            each.join()
