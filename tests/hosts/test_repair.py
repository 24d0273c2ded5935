"""`health.repair` on a test host, which really reboots. Its nvidia-smi and its kernel log are stand-ins."""

import pytest

from tests.support import nvidia
from tests.support.room import room_in
from tests.support.waiting import until

SMI, LOG = "/usr/bin/nvidia-smi", "/run/stand-in-kmsg"
DRIVER = "550.54.15"
"""It has no recovery action, so an Xid counts even if it is logged while the agent restarts."""
REPAIR = "maintain/n1/repair"


@pytest.mark.long
def test_a_gpu_is_reset_a_node_is_rebooted_and_a_third_fault_is_left_alone(lab, shared_cache):
    (host,), cards = lab.boot("n1"), nvidia.gpus(2)
    for path in (SMI, f"{SMI}.reset"):
        host.write(path, nvidia.script(cards, DRIVER), 0o755)
    # /run is empty after a reboot, as the kernel's log is.
    host.write("/etc/tmpfiles.d/kmsg.conf", f"f {LOG}\n")
    host.write(LOG, "")
    with room_in(lab, shared_cache, health={"repair": True, "delay": "0s"}) as room:
        room.add(host, "--no-node-exporter", "--disable-engine", "llamacpp")
        host.run(f"echo 'kernel_log: {LOG}' >>/etc/llmgw/agent.yaml; systemctl restart llmgw-agent")

        def log(number, code):
            host.run(f"cat >>{LOG}", input=nvidia.kernel_record(number, nvidia.xid(cards[1], code)))
            until(lambda: room.node("n1")["gpus"][1]["fault"], f"Xid {code}")

        def repaired():
            node = room.node("n1")
            ended = [
                each
                for each in room.get("/operations")
                if each["id"] == REPAIR and each["state"] != "running"
            ]
            assert not [each for each in ended if each["state"] == "failed"], ended
            return ended and node["status"] == "ready" and not node["gpus"][1]["fault"]

        def boot_id():
            return host.read("/proc/sys/kernel/random/boot_id")

        first_boot = boot_id()
        log(1, 119)
        until(repaired, "the reset", 300)
        assert (host.read(f"{SMI}.resets").split(), boot_id()) == ([cards[1].uuid], first_boot)

        log(2, 79)
        until(lambda: host._keeper.poll() is not None, "the host to go down", 300)
        host.halt(orderly=False)
        host.start()
        until(repaired, "the reboot", 300)
        assert host.read(f"{SMI}.resets").split() == [cards[1].uuid] and boot_id() != first_boot

        log(1, 48)
        until(lambda: "it has had 2 repairs" in str(room.get("/status")), "the limit")
        room.run("ctl", "repair", "n1")
        assert repaired()
