"""Runs on a test host in the agent's place: a real `Tenant`, told and heard through files in /run/tenant."""

import sys
import threading
import time
from pathlib import Path

from llmgw.agent.slurm import gate
from llmgw.agent.slurm.tenancy import Overtaken, Tenant
from llmgw.proto.slurm_node import Posture, SlurmOrders
from llmgw.util.files import write_atomic

DATA, TALK = Path("/var/lib/tenant"), Path("/run/tenant")


def main(name, kind):
    for folder in (DATA, TALK):
        folder.mkdir(exist_ok=True)
    orders = SlurmOrders(digest="", existing=kind == "existing", name=name)
    if not orders.existing:
        gate.install(DATA)
    held = TALK / "gpu-memory"
    tenant = Tenant(DATA, lambda: orders, lambda: held.read_text() if held.exists() else None)

    def keep():
        while True:
            if not (TALK / "asleep").exists():
                tenant.keep()
            time.sleep(0.3)

    def assume(posture):
        try:
            tenant.assume(posture, lambda: None)
            write_atomic(TALK / f"done-{posture.number}", "holds")
        except Overtaken:
            write_atomic(TALK / f"done-{posture.number}", "overtaken")

    threading.Thread(target=keep).start()
    while True:
        for order in TALK.glob("*.order"):
            threading.Thread(target=assume, args=[Posture.model_validate_json(order.read_text())]).start()
            order.unlink()
        write_atomic(TALK / "view", tenant.observe().model_dump_json())
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
