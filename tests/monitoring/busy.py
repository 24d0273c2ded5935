"""A store with something of everything that is measured."""

import time

from llmgw.control.maintenance import claims, facility
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm import lending
from llmgw.proto.calls import Outcome, install_ref
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.reports import Gpu, Health, Load
from llmgw.proto.slurm import EnableRequest, LendRequest
from llmgw.proto.slurm_node import SlurmReport
from llmgw.proto.slurm_queue import Queue, Running, Waiting
from llmgw.proto.traffic import BOUNDS, Batch, Demand, ModelTraffic, Spread
from llmgw.security.identity import Identity, Role
from llmgw.store import certificates, demand, nodes, operations, slurm_queue, traffic
from llmgw.store import slurm as stored_slurm
from tests.support.stored import add_model, add_node, at_once, reconcile, serve_all

ODD = 'org/a"b\\c'
FACILITY = {"margin": 0.1, "budgets": {"rack:r1": "10kW"}}
PROFILE = {"engine": "llamacpp", "gpus": 1}


def gpus(count):
    return [Gpu(index=n, gpu_class="h100", memory=80 * 2**30, power_limit=700) for n in range(count)]


def machine(db, id, rack, **more):
    labels = {"llmgw.io/rack": rack, "llmgw.io/pdu": "p2, p1", "team": "nlp"}
    add_node(db, id, **{"labels": labels, "gpus": gpus(2), "base_power": 100, "node_exporter": False} | more)


def fill(db, state):
    machine(db, "gpu-serving", "r1", node_exporter=True)
    add_model(db, "chat", profiles=[PROFILE])
    add_model(db, ODD, profiles=[PROFILE | {"gpus": 8}])
    reconcile(db, state)
    serve_all(db)
    nodes.heard(db, {}, {"gpu-serving": Load(power=650)})
    for name, rack in (("gpu-held", "r2"), ("gpu-lost", "r3"), ("gpu-lent", "r3")):
        machine(db, name, rack)
    sick = [gpus(1)[0], Gpu(index=1, unusable="fell off the bus")]
    machine(
        db, "gpu-sick", "r3", gpus=sick, features=["gpu faults", "maintenance", "uninstall"], own_unit=True
    )
    facility.hold(db, state.config, "ann", HoldRequest(domain="rack:r2"))
    nodes.set_presence(db, "gpu-lost", "lost")
    claims.follow_health(db, "gpu-sick", Health(problems=["Xid 79"]))
    slurm.enable(db, "ann", EnableRequest(controller="gpu-serving", nodes=["gpu-lent", "gpu-held"]))
    at_once(db, lending.prepare, state.config, "ann", LendRequest(nodes=["gpu-lent"]))
    hear_queue(db)
    fail_install(db)
    certificates.record(db, "f1", Identity(Role.NODE, "gpu-serving"), time.time() + 86400)
    serve(db)


def hear_queue(db):
    waiting = [Waiting(count=3, first="7", nodes=2, gpus_per_node=2)]
    running = [Running(id="5", nodes=["gpu-lent"], gpus=1, started_at=0)]
    stored_slurm.save_report(db, "gpu-serving", SlurmReport(key_number=1))
    slurm_queue.save(db, "gpu-serving", Queue(pending=4, waiting=waiting, running=running))
    slurm_queue.note_requeues(db, "gpu-lent", 2)


def fail_install(db):
    ref = install_ref("gpu-sick", "llamacpp")
    operations.request(db, ref)
    outcome = Outcome(
        id=ref.id, generation=operations.get(db, ref.id).generation, step="no disk", failed=True
    )
    assert operations.finish(db, outcome)
    return outcome


def serve(db):
    counts = [{0.1: 3, 2.5: 1}.get(bound, 0) for bound in BOUNDS]
    spread = Spread(counts=[*counts, 1], total=402.0)
    served = ModelTraffic(
        requests={"ok": 4, "failed": 1},
        prompt_tokens=70,
        completion_tokens=30,
        first_token=spread,
        duration=spread,
    )
    now = time.time()
    traffic.add(db, [Batch(sender="w", number=1, at=now, models={"chat": served})], now)
    hear_gateway(db)


def hear_gateway(db):
    demand.put(db, "gateway", "w", {"chat": Demand(in_flight=2, queued=7, peak=9)}, time.time())
