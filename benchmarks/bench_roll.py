"""llmgw's own share of a node's turn in a roll. It needs what the test hosts need."""

import io
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.figures import report
from tests.support.hosts import Lab
from tests.support.reboots import firmware_of
from tests.support.room import room_in
from tests.support.waiting import until

RUNS = 3
AGENT_STARTED = 'date +%s.%N -d "$(systemctl show --timestamp=us+utc -P ExecMainStartTimestamp llmgw-agent)"'


def own_share(room, host):
    """From the command to the roll's end, less the time from the order to reboot until systemd starts the agent."""
    script, began = {"name": "nothing.sh", "text": "true"}, time.time()
    room.admin.post("/roll", {"nodes": [host.name], "run": script, "reboot": True, "check": script})
    until(lambda: room.get("/roll")["state"] != "running", "the roll", 300)
    took = time.time() - began
    assert room.get("/roll")["state"] == "done", room.get("/roll")["step"]
    ordered = max(each["at"] for each in room.get("/events") if each["what"] == f"rebooting {host.name}")
    return took - (float(host.run(AGENT_STARTED).stdout) - ordered)


def main():
    cache = Path.home() / ".cache" / "llmgw-tests"
    with tempfile.TemporaryDirectory() as scratch, Lab(scratch) as lab, redirect_stdout(io.StringIO()):
        (host,) = lab.boot("n1")
        with room_in(lab, cache) as room, firmware_of([host]):
            room.add(host, "--no-node-exporter")
            shares = [own_share(room, host) for _ in range(RUNS)]
    report("an idle node's turn, less its shutdown and boot", shares, "s", 15)
