"""Keeps a site's power saving from switching this node off.

To Slurm, a node that serves is idle. A lent one stays on too, since its agent is needed to take it back.
Before Slurm 23.02 only slurm.conf can exempt a node, so the node restarts its idle time instead.
"""

import time

from llmgw.agent.slurm.controller import Controller
from llmgw.slurm.states import Node

READ_EVERY = 30.0
"""Seconds between looks at the site's settings."""


class Awake:
    """Keeps a site's power saving from switching off a node that Slurm takes for idle."""

    def __init__(self) -> None:
        self._suspend_time: int | None = None
        self._read_due = self._due = 0.0

    def keep(self, controller: Controller, member: bool) -> None:
        """A node that has left Slurm's membership may still serve, and is kept on while it has llmgw's drain."""
        now = time.monotonic()
        if now >= self._read_due:
            self._read_due = now + READ_EVERY
            earlier, self._suspend_time = self._suspend_time, controller.suspend_time()
            if self._suspend_time != earlier:
                self._due = now
        if self._suspend_time is None or now < self._due:
            return
        self._due = now + min(self._suspend_time / 4, READ_EVERY)
        node = controller.node()
        if node and (member or node.out_because == "llmgw") and _may_be_switched_off(node):
            controller.restart_idle_time(node)
        # Early enough to make up for a controller or an agent that is away for a while.
        self._due = now + self._suspend_time / 4


def _may_be_switched_off(node: Node) -> bool:
    # What an operator has asked for, such as a reboot or `State=POWER_DOWN`, stands.
    asked = any(flag.startswith(("REBOOT", "POWER", "INVALID")) for flag in node.flags)
    return node.base in ("IDLE", "DOWN") and not node.busy and not asked
