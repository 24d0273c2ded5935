"""What is under way during the faults. Whether it still is, the hosts say: the API may be down."""

import hashlib
import itertools
import os
import subprocess
import time
from contextlib import ExitStack

from tests.artifacts.models import save_gguf
from tests.chaos import census
from tests.chaos.invariants import Closed
from tests.chaos.site import CONTROLLER, RACKS
from tests.support.reboots import firmware_of
from tests.support.waiting import until


def _claims(look, node):
    return {claim["owner"] for claim in look.node(node)["claims"]}


class Operation:
    nodes = ()
    """Those that it empties."""
    bait = 0
    """Replicas of `bait` that must serve at its end."""

    def __init__(self, watch):
        self.watch, self.site = watch, watch.site

    def under_way(self, censuses):
        return any(each.replicas for each in censuses if each.node in self.nodes)

    def leaving(self, engine, node):
        return node in self.nodes

    def unfinished(self, censuses):
        """What the hosts still lack, once the API says that it is done."""
        return []

    def goes_on_after(self, view):
        """Whether it has failed as a fault may make it, and has been started again."""
        return False

    def end(self):
        pass

    def _close(self, words, owner):
        """Called on the acknowledgement. `bait` then asks for the very nodes that nothing may come to."""
        nodes, watch = self.nodes, self.watch
        watch.promise(words, lambda look: all(owner in _claims(look, node) for node in nodes))
        had = frozenset(replica["id"] for replica in self.site.command("/replicas"))
        watch.closed = Closed(nodes, had, time.monotonic())
        self.site.command("/scale", {"model": "bait", "replicas": 1})

    def _lay_bait(self, nodes):
        self.nodes = tuple(nodes)
        for node in nodes:
            self.site.command(f"/nodes/{node}/labels", {"set": {"bait": "here"}})

    def _take_bait_away(self):
        self.site.command("/scale", {"model": "bait", "replicas": 0})
        for node in self.nodes:
            self.site.command(f"/nodes/{node}/labels", {"remove": ["bait"]})
        self.watch.closed = None


class Drain(Operation):
    def begin(self, node):
        self._lay_bait([node])
        self.id = self.site.command(f"/nodes/{node}/drain", {})["operation"]
        self._close(f"drain {node}", "operator")

    def end(self):
        self._take_bait_away()
        self.site.command(f"/nodes/{self.nodes[0]}/uncordon", {})


class Hold(Operation):
    def begin(self, node):
        self.domain = f"rack:{RACKS[node]}"
        self._lay_bait([name for name, rack in RACKS.items() if rack == RACKS[node]])
        self.id = self.site.command("/facility/hold", {"domain": self.domain, "drain": True})["operation"]
        self._close(f"hold {self.domain}", f"hold:{self.domain}")

    def end(self):
        self._take_bait_away()
        self.site.command("/facility/release", {"domain": self.domain})


class Lend(Operation):
    """A job waits for the node from before the command, so it starts as soon as anything lets it."""

    prelude = ""

    def begin(self, node):
        self.node = node
        self._lay_bait([node])
        self._submit()
        assert self.site.command("/slurm/lend", {"nodes": [node]})["lent"] == [node]
        self.id = f"slurm/{node}"
        self._close(f"lend {node}", "slurm")

    def _submit(self):
        script = f"#!/bin/sh\n{self.prelude}\n{census.JOB}\n"
        command = f"runuser -u admin -- sbatch --chdir=/tmp -o /dev/null --gres=gpu:1 -w {self.node}"
        self.site.hosts[CONTROLLER].run(command, input=script, check=False)

    def under_way(self, censuses):
        return any(not each.ledger["slurm"]["has_node"] for each in censuses if each.node == self.node)

    def unfinished(self, censuses):
        if any(each.of("job") for each in censuses if each.node == self.node):
            return []
        # Slurm loses a job whose launch met a fault, or keeps it back for two minutes. That is not llmgw's.
        waiting = self.site.hosts[CONTROLLER].run("squeue -h -t PD -o %r", check=False).stdout
        if all(
            reason.startswith(("BeginTime", "launch", "JobHeld", "job req"))
            for reason in waiting.splitlines()
        ):
            self._submit()
        return [f"no job has started on {self.node}: {waiting.split()}"]


class Reclaim(Operation):
    """It follows a lend. The job never ends by itself, and `bait` waits for the node."""

    bait = 1

    def begin(self, node):
        self.node, self.id = node, f"slurm/{node}"
        self.watch.closed = None
        self.site.command("/slurm/reclaim", {"nodes": [node], "deadline": "4s"})

    def under_way(self, censuses):
        return any(each.ledger["slurm"]["has_node"] for each in censuses if each.node == self.node)

    def unfinished(self, censuses):
        return [f"{each.node} still has a job" for each in censuses if each.of("job")]

    def end(self):
        self.nodes = (self.node,)
        self._take_bait_away()
        self.site.hosts[CONTROLLER].run("scancel --user admin", check=False)


class LendByDemand(Lend):
    """No command names the node: a job waits for it, and the policy moves its replicas away."""

    id = "slurm"
    # The job uses all of its notice. Otherwise most take-backs would be over before a fault could meet them.
    prelude = "trap '' TERM"

    def begin(self, node):
        self.node = node
        self.site.command("/slurm/auto", {"spare_gpus": 0, "notice": "4s"})
        self._submit()

    def leaving(self, engine, node):
        return node == self.node


class RecallByDemand(Reclaim):
    """It follows a lend by demand. `bait` fits only the lent node, so the policy has to take that back."""

    def begin(self, node):
        self.node, self.id = node, f"slurm/{node}"
        self.site.command(f"/nodes/{node}/labels", {"set": {"bait": "here"}})
        self.site.command("/scale", {"model": "bait", "replicas": 1})

    def end(self):
        self.site.command("/slurm/auto", method="DELETE")
        super().end()


class Rollout(Operation):
    id = "model/chat"

    def begin(self, _):
        def version(models):
            return next(model["version"] for model in models if model["name"] == "chat")

        wanted = version(self.site.command("/models")) + 1
        self.site.version += 1
        self.site.command("/apply", {"models": [self.site.model("chat")]})
        self.watch.promise(f"apply version {wanted}", lambda look: version(look.models) == wanted)

    def leaving(self, engine, node):
        return engine.model == "chat" and engine.version != self.site.version

    def under_way(self, censuses):
        return any(self.leaving(engine, each.node) for each in censuses for engine in each.of("engine"))

    def unfinished(self, censuses):
        return ["an engine of the old version runs"] if self.under_way(censuses) else []


class Roll(Operation):
    """The script counts its runs on the node's disk, and the node really reboots."""

    id = "roll"
    EXCUSES = ("is unknown", "exit status 28", "No space left", "is full", "was not started")
    """A power cut during the script, and a full disk. Neither may be passed over, so each stops the roll."""

    _rounds = itertools.count(1)

    def begin(self, node):
        self.node, self.host, self.tries = node, self.site.hosts[node], 0
        self.runs = f"root/runs-{time.monotonic_ns()}"
        self._held = ExitStack()
        self.firmware = self._held.enter_context(firmware_of([self.host], lambda host: host.switching))
        self._start()
        self.watch.promise(f"roll {node}", lambda look: any(each["id"] == "roll" for each in look.operations))
        # The faults come in a round's first seconds, so every other roll has them meet its script and its reboot.
        if next(self._rounds) % 2:
            until(self._count, "the script to start", 240)

    def _start(self):
        self.tries += 1
        script = {"name": "count.sh", "text": f"echo ran >>/{self.runs} || exit 28\nsleep 3\n"}
        self.site.command("/roll", {"nodes": [self.node], "run": script, "reboot": True})

    def _count(self):
        file = self.host.files / self.runs
        return len(file.read_text().split()) if file.exists() else 0

    def leaving(self, engine, node):
        return node == self.node

    def under_way(self, censuses):
        return not self.firmware.boots[self.node]

    def goes_on_after(self, view):
        if view["state"] != "failed" or not any(words in view["step"] for words in self.EXCUSES):
            return False
        if self._is_heard():
            self.watch.say(f"  running the roll again, after: {view['step']}")
            self._start()
        return True

    def _is_heard(self):
        (node,) = (each for each in self.site.command("/nodes") if each["id"] == self.node)
        return node["state"] not in ("unreachable", "lost")

    def unfinished(self, censuses):
        found = []
        if not 1 <= self._count() <= self.tries:
            found.append(f"the script ran {self._count()} times on {self.node}, in {self.tries} rolls")
        if self.firmware.boots[self.node] > 1:
            found.append(f"{self.node} rebooted itself {self.firmware.boots[self.node]} times")
        return found

    def end(self):
        self._held.close()


class Stage(Operation):
    """New weights go from node to node, over links that are slowed so that it takes a quarter of a minute."""

    id = "stage/ballast"
    SIZE, RATE = 32 * 2**20, "16mbit"

    def begin(self, _):
        self.file = self.site.folder / "ballast.gguf"
        with save_gguf(self.file).open("ab") as file:
            file.write(os.urandom(self.SIZE))
        self.digest = hashlib.sha256(self.file.read_bytes()).hexdigest()
        self._shape(f"replace dev {{}} root tbf rate {self.RATE} burst 128k latency 50ms")
        self._start()
        self.watch.promise("stage", lambda look: any(each["id"] == self.id for each in look.operations))
        reading = "ss -Htn state established dport 7444"
        until(
            lambda: any(host.run(reading).stdout for host in self.site.hosts.values()),
            "a node to read from another",
        )

    def _shape(self, change):
        """A host that has rebooted has a new port, with no limit."""
        with self.site.lab.inside():
            for host in self.site.hosts.values():
                subprocess.run(["tc", "qdisc", *change.format(host.port).split()], capture_output=True)

    def _start(self):
        model = self.site.model("bait") | {"name": "ballast", "source": f"file:{self.file}"}
        self.site.command("/apply", {"models": [model | {"profiles": [{"gpus": 1}]}], "stage": True})

    def _copies(self):
        blob = f"var/lib/llmgw-agent/cache/blobs/{self.digest}"
        return {name: host.files / blob for name, host in self.site.hosts.items()}

    def under_way(self, censuses):
        return not all(copy.exists() for copy in self._copies().values())

    def goes_on_after(self, view):
        if view["state"] != "failed" or "full" not in view["step"]:
            return False
        self.watch.say(f"  staging again, after: {view['step']}")
        self._start()
        return True

    def unfinished(self, censuses):
        return [
            f"{name} has no sound copy of the staged weights"
            for name, copy in self._copies().items()
            if not copy.exists() or hashlib.sha256(copy.read_bytes()).hexdigest() != self.digest
        ]

    def end(self):
        self._shape("delete dev {} root")
        for copy in self._copies().values():
            copy.unlink(missing_ok=True)


OPERATIONS = {
    "drain": Drain,
    "hold": Hold,
    "lend": Lend,
    "reclaim": Reclaim,
    "auto-lend": LendByDemand,
    "auto-recall": RecallByDemand,
    "rollout": Rollout,
    "roll": Roll,
    "stage": Stage,
}
