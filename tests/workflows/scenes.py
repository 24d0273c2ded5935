"""What is played to record each workflow's history. A scene gives the runs to keep, by their fixtures' names."""

from llmgw.control.health import accepting
from llmgw.control.maintenance import bookings, drains, facility, restarts
from llmgw.control.models import changes
from llmgw.control.nodes import onboarding, removal
from llmgw.control.rolls import requests as rolls
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import schedules
from llmgw.control.slurm.auto import settings as auto
from llmgw.control.upgrades import requests as upgrades
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.onboarding import AddRequest
from llmgw.proto.reports import Gpu
from llmgw.proto.rolls import RollRequest, ScriptFile
from llmgw.proto.slurm import EnableRequest, ScheduleRequest
from llmgw.proto.slurm_auto import AutoSettings
from llmgw.proto.staging import stage_ref
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import operations
from tests.support.stored import add_model, at_once
from tests.support.waiting import eventually

GPUS = [Gpu(index=0, gpu_class="h100", memory=80 * 2**30)]
NIGHT = {"days": "mon", "opens": "03:00", "closes": "03:01", "zone": "UTC"}


async def install(world):
    await world.add_node("bare", engines={})
    await world.ended("install/bare/llamacpp")
    return {"InstallEngine": "install/bare/llamacpp"}


async def onboard(world):
    await world.write(onboarding.add, "ann", AddRequest(addresses=["127.0.0.9"], interactive=True))
    await world.step("onboard/127.0.0.9", "waiting for a fabric's name")
    await world.handle("onboard/127.0.0.9").signal("name_fabrics", {"ib-a": "east"})
    await world.ended("onboard/127.0.0.9")
    return {"OnboardNode": "onboard/127.0.0.9"}


async def serve_and_drain(world):
    await world.write(add_model, "chat")
    (replica,) = await world.serving("chat")
    await world.write(operations.request, stage_ref("chat"))
    await world.ended("stage/chat")
    await world.write(drains.drain, world.config, "ann", "bare", DrainRequest(grace=1))
    await world.ended("drain/bare")
    await world.ended(f"replica/{replica.id}")
    await world.write(changes.delete, "ann", "chat")
    ids = {"StageWeights": "stage/chat", "DrainNode": "drain/bare", "Replica": f"replica/{replica.id}"}
    return ids | {"Reconcile": "reconcile"}


async def two_ranks(world):
    for name in ("g1", "g2"):
        vllm = {"vllm": world.nodes["bare"].engines["llamacpp"].model_copy(update={"supplied": True})}
        await world.add_node(name, gpus=GPUS, fabrics=["ib"], engines=vllm, disabled_engines=["llamacpp"])
    await world.write(add_model, "big", profiles=[{"engine": "vllm", "nodes": 2, "gpus": 1}])
    (replica,) = await world.serving("big")
    await world.handle(f"replica/{replica.id}").signal("stop")
    await world.ended(f"replica/{replica.id}")
    await world.write(changes.delete, "ann", "big")
    return {"Replica-ranks": f"replica/{replica.id}"}


async def hold(world):
    await world.write(facility.hold, world.config, "ann", HoldRequest(domain="rack:of-bare"))
    await world.step("facility", "rack:of-bare")
    await world.handle("facility").signal("hold", {"domain": "rack:of-g1", "drain": True})
    await world.step("hold/rack:of-g1", "safe to power off")
    await world.handle("hold/rack:of-g1").signal("release")
    await world.handle("facility").signal("release", {"domain": "rack:of-bare"})
    await world.ended("hold/rack:of-g1")
    await world.step("facility", "nothing is held")
    return {"Facility": "facility", "HoldDomain": "hold/rack:of-g1"}


async def book(world):
    await world.add_node("host")
    await world.write(add_model, "moved", profiles=[{"gpus": 0}])
    await world.serving("moved")
    await world.write(lambda db: restarts.start(db, "ann", restarts.named(db, "moved"), may_interrupt=False))
    await world.write(
        bookings.hold, world.config, "ann", HoldRequest(domain="rack:of-bare", at="+1s", until="+4s")
    )
    ids = {"RestartReplicas": "restart/moved", "BookedHold": "booking/rack:of-bare", "Rebalance": "rebalance"}
    for id in ids.values():
        await world.ended(id)
    await world.write(changes.delete, "ann", "moved")
    return ids


async def lend(world):
    await world.write(slurm.enable, "ann", EnableRequest(controller="g2", nodes=["g2"]))
    await world.step("slurm", "Slurm is on")
    await world.step("slurm/g2", "llmgw has it")
    await world.handle("slurm/g2").signal("lend")
    await world.step("slurm/g2", "lent, running")
    await world.handle("slurm/g2").signal("reclaim")
    await world.step("slurm/g2", "llmgw has it")
    await world.write(
        at_once,
        schedules.prepare_put,
        world.config,
        "ann",
        ScheduleRequest(name="night", nodes=["g2"], **NIGHT),
    )
    await world.until(lambda db: operations.get(db, "schedule/night").step != "queued")
    await world.write(auto.turn_on, "ann", AutoSettings())
    await world.step("slurm-auto", "queue is unread")
    await world.write(slurm.disable, "ann")
    ids = {"SlurmCluster": "slurm", "SlurmHandover": "slurm/g2", "SlurmSchedule": "schedule/night"}
    ids["SlurmAuto"] = "slurm-auto"
    for id in ids.values():
        await world.ended(id)
    return ids


async def upgrade(world):
    sound, _ = [await world.add_node(name, upgradable=True) for name in ("u1", "u2-broken")]
    await world.write(at_once, upgrades.prepare_start, "ann", UpgradeRequest(all=True))

    async def reports_until_kept():
        await sound.report()
        return sound.machine.trial and not sound.machine.trial.open

    await eventually(reports_until_kept, timeout=90)
    assert "stopped at u2-broken" in (await world.ended("upgrade")).step
    return {"UpgradeNodes": "upgrade"}


async def remove(world):
    await world.add_node("leaver")
    await world.write(removal.uninstall, world.cluster.config, "ann", "leaver")
    assert (await world.ended("remove/leaver")).state == "done"
    return {"RemoveNode": "remove/leaver"}


async def maintain(world):
    await world.add_node("m1")
    script = ScriptFile(name="update.sh", text="true")
    request = RollRequest(nodes=["m1"], run=script, reboot=True, check=script)
    await world.write(at_once, rolls.prepare, world.config, "ann", request)
    assert (await world.ended("roll")).state == "done"
    return {"MaintainNode": "maintain/m1/roll", "RollNodes": "roll"}


async def accept(world):
    await world.write(accepting.accept, "ann", "bare")
    assert (await world.ended("accept-gpus/bare")).state == "done"
    return {"AcceptGpus": "accept-gpus/bare"}


SCENES = [install, accept, onboard, remove, serve_and_drain, two_ranks, hold, book, lend, upgrade, maintain]
"""In one world, in this order."""
