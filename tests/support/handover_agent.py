"""Runs on a test host in the agent's place: a real `Reconciler`, told and heard through files in /run/agent."""

import sys
import threading
import time
from pathlib import Path

from llmgw.agent.slurm import gate
from llmgw.agent.slurm.reconciler import Overtaken, Reconciler
from llmgw.proto.slurm_node import DesiredSetup, DesiredState
from llmgw.util.files import write_atomic

DATA, TALK = Path("/var/lib/agent"), Path("/run/agent")


def main(name, kind):
    for folder in (DATA, TALK):
        folder.mkdir(exist_ok=True)
    setup = DesiredSetup(digest="", existing=kind == "existing", name=name)
    if not setup.existing:
        gate.install(DATA)
    held = TALK / "gpu-memory"
    reconciler = Reconciler(DATA, lambda: setup, lambda: held.read_text() if held.exists() else None)

    def keep():
        while True:
            if not (TALK / "asleep").exists():
                reconciler.keep()
            time.sleep(0.3)

    def apply(desired):
        try:
            reconciler.apply(desired, lambda: None)
            write_atomic(TALK / f"done-{desired.number}", "holds")
        except Overtaken:
            write_atomic(TALK / f"done-{desired.number}", "overtaken")

    threading.Thread(target=keep).start()
    while True:
        for order in TALK.glob("*.order"):
            threading.Thread(target=apply, args=[DesiredState.model_validate_json(order.read_text())]).start()
            order.unlink()
        write_atomic(TALK / "view", reconciler.observe().model_dump_json())
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
