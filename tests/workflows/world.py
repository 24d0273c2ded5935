"""The real workflows, sweep, store and control activities on a real Temporal, in this process.

Only what needs a machine or a download is a stand-in: the nodes' activities, ssh, and the fetches.
"""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager

from temporalio import activity
from temporalio.client import Client
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from llmgw.clients.temporal import _runtime
from llmgw.config.server import ServerConfig
from llmgw.control.maintenance import permits
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.control.upgrades import rolling
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.calls import CONTROL_QUEUE, RankOffer, ShardSpec, Staged, node_queue
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.files import Blob, CondaLock
from llmgw.proto.gpu_calls import GpusFound
from llmgw.proto.installs import EnginePackages, Unpacked
from llmgw.proto.maintenance import FACILITY, Leftovers
from llmgw.proto.onboarding import Dialled, Examined, Session
from llmgw.proto.removal import Uninstalled
from llmgw.proto.reports import (
    FEATURES,
    Health,
    InstalledEngine,
    Load,
    Machine,
    NodeReport,
    ShardReport,
    TrialReport,
)
from llmgw.proto.slurm_node import Hardware, ObservedState, SlurmReport
from llmgw.proto.staging import Delivery
from llmgw.proto.turns import Checked, PermitRequest, ResetEnd, ScriptEnd, ScriptOutput
from llmgw.proto.upgrades import Fetch, Release
from llmgw.proto.weights import ServedWeights
from llmgw.security.identity import Identity, Role
from llmgw.server.agent_api.intake import Intake
from llmgw.server.state import open_state
from llmgw.store import nodes, operations, replicas
from llmgw.util.tasks import pause
from llmgw.worker.control import WORKFLOWS, control_activities
from llmgw.worker.sweep import Sweep
from tests.support.cluster import NO_CUDA
from tests.support.stored import READY
from tests.support.temporal import NAMESPACE
from tests.support.waiting import eventually

SERVED = ServedWeights(entry="/m.gguf")
FABRIC = FabricSuggestion(name="ib-a", adapters=["mlx5_0"], identity="one", description="mlx5_0")
ENGINE = {"llamacpp": InstalledEngine(version="9222", supplied=True)}


class Node:
    """Each activity is the method of that name. It changes what the node has, which is then reported."""

    def __init__(self, world, name, engines=ENGINE, **machine):
        basics = {"release": "0", "address": "127.0.0.1", "platform": "linux-64", "glibc": "2.36", "cpus": 1}
        labels = {"llmgw.io/rack": f"of-{name}"}
        basics |= {"own_unit": True, "boot_id": "boot-0"}
        self.machine = Machine(**basics | {"memory": 2**36, "labels": labels, "features": FEATURES} | machine)
        self.world, self.name, self.engines, self.shards = world, name, dict(engines), {}
        self.slurm, self.jobs, self.leftovers = None, 0, []
        self.postures, self.stopped_at = [], {}
        self.health, self.problems, self.boots, self.comes_back = Health(), [], 0, True
        self.reset_end = ResetEnd()
        self.runs, self.script_end = {}, ScriptEnd(outcome="exited")
        """Each script that it has pretended to run, with its end, by the run's name."""

    async def report(self, first=False):
        report = NodeReport(
            machine=self.machine,
            load=Load(),
            engines=self.engines,
            shards=self.shards,
            slurm=self.slurm,
            health=self.health,
        )
        intake, identity = Intake(self.world.cluster), Identity(Role.NODE, self.name)
        await self.world.write(intake.apply, identity, "", report, first=first)

    async def fetch_weights(self, _):
        pass

    stage_weights = copy_release = fetch_weights

    async def try_release(self, switch):
        """The release fails on a node whose name says so."""
        new, fails = switch["release"]["name"], "broken" in self.name
        state = {"state": "undone", "cause": "crash", "why": "it stopped"} if fails else {"state": "trying"}
        trial = TrialReport(attempt=switch["attempt"], old="0", new=new, **state)
        self.machine = self.machine.model_copy(update={"trial": trial, "release": "0" if fails else new})
        await self.report()

    async def keep_release(self, _):
        trial = self.machine.trial.model_copy(update={"state": "kept"})
        self.machine = self.machine.model_copy(update={"trial": trial})
        await self.report()

    async def _permit(self, order):
        assert not self.shards and not self.jobs
        request = PermitRequest(order=order, boot_id=self.machine.boot_id)
        return await self.world.write(permits.permit, self.name, request)

    async def run_script(self, order):
        permit = await self._permit(order)
        _, end = self.runs.setdefault(permit.run, (permit.script, self.script_end))
        output = ScriptOutput(order=order, text=f"output of {permit.script}")
        await self.world.write(permits.keep_output, self.name, output)
        return end

    async def reset_gpus(self, order):
        await self._permit(order)
        return self.reset_end

    async def reboot(self, order):
        if not (await self._permit(order)).rebooted:
            self.boots, self.health = self.boots + 1, Health()
            self.machine = self.machine.model_copy(update={"boot_id": f"boot-{self.boots}"})
            await self.world.write(nodes.set_presence, self.name, "unreachable")
        if self.comes_back:
            await self.report()

    async def check_node(self, _):
        return Checked(problems=self.problems)

    async def uninstall(self, _):
        return Uninstalled(notes=[])

    async def accept_gpus(self, _):
        return GpusFound(gpus=len(self.machine.gpus), faults=[])

    async def offer_rank(self, shard):
        return RankOffer(on_fabric=None, otherwise="127.0.0.1", port=None if shard["rank"] else 29500)

    async def start_shard(self, launch):
        shard = launch["shard"]
        self.shards[shard["replica"]] = ShardReport(model=shard["model"], gpus=shard["gpus"], status=READY)
        await self.report()

    async def stop_shard(self, order):
        self.stopped_at.setdefault(order["replica"], time.time())
        self.shards.pop(order["replica"], None)
        await self.report()

    async def confirm_empty(self, _):
        return Leftovers(found=[*self.shards, *self.leftovers])

    async def install_engine(self, _):
        return Unpacked(prefix="one")

    async def prove_engine(self, trial):
        target = trial["target"]
        have = InstalledEngine(version=trial["version"], build=target["build"], asked=target["version"])
        self.engines[target["engine"]] = have
        await self.report()

    async def converge_slurm(self, _):
        orders = await self.world.read(lambda db: ClusterSnapshot.read(db).desired_setup(self.name))
        hardware = Hardware(hostname=self.name, cpus=1, memory_mib=1, version="22.05")
        self.slurm = SlurmReport(
            applied=orders.digest if orders else "",
            hardware=hardware,
            tenancy=self.slurm.tenancy if self.slurm else ObservedState(jobs=0, number=-1),
        )
        await self.report()

    async def assume_posture(self, posture):
        self.postures.append((time.time(), posture))
        self.jobs = 0 if posture["requeue"] else self.jobs
        await self.world.beat_until(lambda: posture["want"] != "ours" or not self.jobs)
        state = "IDLE" if posture["want"] == "open" else "IDLE+DRAIN"
        seen = ObservedState(
            state=state, slurm_has_it=posture["want"] != "ours", number=posture["number"], jobs=self.jobs
        )
        self.slurm = self.slurm.model_copy(update={"tenancy": seen})
        await self.report()


class Elsewhere:
    """The server's activities that would download something, or dial a machine."""

    def __init__(self, world):
        self.world = world

    async def fetch_engine(self, intent):
        lock = CondaLock(platform="linux-64", packages=[])
        return EnginePackages(target=intent["target"], version="9222", lock=lock)

    async def fetch_release(self, fetch):
        release = Release(name="1", blob=Blob(name="bundle", size=1, sha256="5" * 64), unpacked_size=1)
        await self.world.write(rolling.pin, Fetch(**fetch), release)

    async def prepare_weights(self, ref):
        replica = await self.world.read(replicas.get, ref["subject"])
        same = {"replica": replica.id, "model": replica.model, "task": "generate", "profile": replica.profile}
        same |= {"context": 1024, "load_timeout": 60, "backoff": 1, "finish_streams": 60}
        shards = [ShardSpec(**same, node=s.node, gpus=s.gpus, rank=n) for n, s in enumerate(replica.shards)]
        return Staged(shards=shards, weights=SERVED)

    async def prove_and_route(self, ref):
        await self.world.write(replicas.route, ref["subject"])

    async def prepare_stage(self, targets):
        return Delivery(model=targets["model"], weights=SERVED)

    async def log_in(self, onboarding):
        config = AgentConfig(node="new", servers=["127.0.0.1"])
        return Session(onboarding=onboarding, platform="linux-64", config=config)

    async def run_doctor(self, _):
        return Examined(notes=[], problems=[], fabrics=[FABRIC])

    async def dial_back(self, _):
        return Dialled()

    async def install_release(self, _):
        pass

    certify_node = start_agent = await_join = install_release

    async def set_up_exporter(self, _):
        return "the node exporter runs"

    async def await_engines(self, _):
        return "new is ready"


class World:
    def __init__(self, folder, temporal, **settings):
        self.temporal = temporal
        config = ServerConfig(state_dir=folder, cache_dir=folder / "cache", engines=NO_CUDA, **settings)
        self.cluster = open_state(config)
        self.config, self.read, self.write = (
            self.cluster.config,
            self.cluster.store.read,
            self.cluster.store.write,
        )
        self.nodes = {}
        self.stuck = set()
        """The names of activities that do not end while they are in here. "NAME answers" lets one act first."""
        self.begun = Counter()
        self.client = self._stack = None
        self._written = self.cluster.store.watch()

    async def beat_until(self, condition):
        while not condition():
            activity.heartbeat()
            await asyncio.sleep(0.1)

    def _stand_ins(self, holder):
        def define(name):
            async def run(argument):
                self.begun[name] += 1
                await self.beat_until(lambda: name not in self.stuck)
                answer = await getattr(holder, name)(argument)
                if (answering := f"{name} answers") in self.stuck:
                    self.begun[answering] += 1
                    await self.beat_until(lambda: answering not in self.stuck)
                return answer

            return activity.defn(name=name)(run)

        names = [name for name in vars(type(holder)) if not name.startswith("_") and name != "report"]
        return {name: define(name) for name in names}

    async def _work(self, queue, **what):
        # Unsandboxed, so that a test's lower limits reach the workflows. The replays use the sandbox.
        worker = Worker(self.client, task_queue=queue, workflow_runner=UnsandboxedWorkflowRunner(), **what)
        await self._stack.enter_async_context(worker)

    async def add_node(self, name, **more):
        self.nodes[name] = node = Node(self, name, **more)
        await self._work(node_queue(name), activities=list(self._stand_ins(node).values()))
        await node.report(first=True)
        return node

    async def start(self):
        self.client = await Client.connect(
            self.temporal.address,
            namespace=NAMESPACE,
            identity="test",
            data_converter=pydantic_data_converter,
            runtime=_runtime(),
        )
        self._stack = AsyncExitStack()
        real = {
            getattr(each, "__temporal_activity_definition").name: each
            for each in control_activities(self.cluster)
        }
        activities = real | self._stand_ins(Elsewhere(self))
        await self._work(CONTROL_QUEUE, workflows=WORKFLOWS, activities=list(activities.values()))
        for name, node in self.nodes.items():
            await self._work(node_queue(name), activities=list(self._stand_ins(node).values()))
        sweep = Sweep(self.cluster.store)
        sweep.use(self.client)
        self._stack.callback(asyncio.create_task(sweep.run()).cancel)

    async def stop(self):
        await self._stack.aclose()

    async def until(self, query, what="the condition"):
        async def look():
            if not (found := await self.read(query)):
                await pause(self._written, 1)
            return found

        return await eventually(look, what, timeout=90)

    async def step(self, id, words):
        def reached(db):
            return (operation := operations.get(db, id)) and words in operation.step and operation

        return await self.until(reached, f"{id} to say {words!r}")

    async def ended(self, id):
        def ended(db):
            return (operation := operations.get(db, id)) and operation.state != "running" and operation

        return await self.until(ended, f"the end of {id}")

    async def serving(self, model, count=1):
        def serve(db):
            found = replicas.of_model(db, model)
            return [each.phase for each in found] == ["serving"] * count and found

        return await self.until(serve, f"{model} to serve")

    def handle(self, id, **more):
        return self.client.get_workflow_handle(id, **more)

    async def run_of(self, id):
        return (await self.handle(id).describe()).run_id


@asynccontextmanager
async def world_on(temporal, folder, **settings):
    world = World(folder, temporal, **settings)
    await world.write(operations.request, FACILITY)
    await world.write(operations.replan)
    await world.start()
    try:
        yield world
    finally:
        await world.stop()
        world.cluster.store.close()
