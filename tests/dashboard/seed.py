"""A made-up machine room in a store, with one of each kind of trouble. No process runs on it."""

import math
import random
import time

from llmgw.control import installs
from llmgw.control.access import keys
from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.models import changes
from llmgw.control.slurm import cluster as slurm_settings
from llmgw.control.slurm import handover, lending, schedules
from llmgw.proto.calls import Outcome, Progress, install_ref
from llmgw.proto.keys import Allowance, KeyRequest
from llmgw.proto.log_batch import Gap
from llmgw.proto.maintenance import DrainRequest, HoldRequest
from llmgw.proto.models import ModelSpec
from llmgw.proto.reports import Gpu, GpuLoad, Health, InstalledEngine, Load, Machine
from llmgw.proto.runner import RunnerStatus
from llmgw.proto.slurm import EnableRequest, LendRequest, ScheduleRequest
from llmgw.proto.slurm_auto import GpuSample
from llmgw.proto.slurm_node import ObservedState, SlurmReport
from llmgw.proto.traffic import BOUNDS, Batch, Demand, KeyUse, ModelTraffic, Pace, Spread
from llmgw.proto.weights import Weights
from llmgw.security.tokens import digest
from llmgw.store import claims as stored_claims
from llmgw.store import (
    demand,
    gpu_history,
    nodes,
    operations,
    replica_failures,
    replicas,
    slurm,
    traffic,
    usage,
)
from llmgw.store.request_log import rows
from tests.support import logged, stored
from tests.support.cluster import free_port
from tests.support.stored import at_once

PER_RACK = 8
CARDS = {"h100": ("NVIDIA H100 80GB HBM3", "9.0", 700), "a100": ("NVIDIA A100-SXM4-80GB", "8.0", 400)}
LOG = "INFO loading weights\n\x1b[31mERROR\x1b[0m torch.OutOfMemoryError: CUDA out of memory"


def settings(racks):
    budgets = {f"rack:r{n}": "24kW" if n == 3 else "60kW" for n in range(1, racks + 1)}
    budgets |= {f"pdu:p{n}": "280kW" for n in range(1, math.ceil(racks / 5) + 1)}
    return {"facility": {"budgets": budgets}, "engines": {"sglang": {"build": "none"}}}


def name_of(rack, slot):
    return f"gpu{(rack - 1) * PER_RACK + slot:03}"


def _node(db, rack, slot, text):
    kind = "a100" if rack % 4 == 0 else "h100"
    card, capability, limit = CARDS[kind]
    broken = f"GPU 5 has uncorrectable ECC errors{text}" if (rack, slot) == (2, 6) else None
    gpus = [
        Gpu(
            index=index,
            name=card + text,
            gpu_class=kind,
            compute_capability=capability,
            memory=80 * 2**30,
            power_limit=limit,
            unusable=broken if index == 5 else None,
        )
        for index in range(8)
    ]
    labels = {"llmgw.io/room": f"a{text}", "llmgw.io/rack": f"r{rack}", "llmgw.io/pdu": f"p{(rack + 4) // 5}"}
    node = nodes.Node(
        id=name_of(rack, slot),
        machine=Machine(
            release="0.1.0",
            address="127.0.0.1",
            platform="linux-64",
            glibc="2.36",
            cpus=128,
            memory=2**41,
            gpus=gpus,
            driver_version="580.65.06",
            cuda_version="13.0",
            labels=labels,
            base_power=800,
            fabrics=["ib-a"],
        ),
        load=Load(gpus=[GpuLoad(index=index, power_draw=350 if rack == 3 else 70) for index in range(8)]),
        engines={"llamacpp": InstalledEngine(version="9222"), "vllm": InstalledEngine(version="0.32.0")},
        presence="here",
        key="",
        seen_at=time.time(),
    )
    nodes.save(db, node)
    if broken:
        claims.follow_health(db, node.id, Health(problems=[broken]))
    return node


def _installs(db, config, every, text):
    """Each node has what it is meant to have, but for one that is installing and one that failed to."""
    for node in every:
        bare = node.model_copy(update={"engines": {}})
        installs.ensure(db, config, bare)
        have = {}
        for engine in ("llamacpp", "vllm"):
            install = operations.get(db, install_ref(node.id, engine).id)
            target = installs.attempt_of(install).target
            if (node.id, engine) == (name_of(1, 2), "llamacpp"):
                operations.note_progress(db, Progress(id=install.id, step="copying the packages to the node"))
                continue
            failed = (node.id, engine) == (name_of(2, 3), "llamacpp")
            step = f"/var/lib/llmgw has 1.2 GiB free, and it needs 4 GiB{text}" if failed else "installed"
            operations.finish(
                db, Outcome(id=install.id, generation=install.generation, failed=failed, step=step)
            )
            if not failed:
                version = target.version.lstrip("<=")
                have[engine] = InstalledEngine(version=version, asked=target.version, build=target.build)
        nodes.save(db, node.model_copy(update={"engines": have}))


def _model(db, name, repository, count, **profile):
    weights = Weights(source=f"hf:{repository}", format="safetensors")
    spec = ModelSpec(
        name=name, source=weights.source, replicas=count, profiles=[{"engine": "vllm", **profile}]
    )
    at_once(db, changes.prepare_model, "otto", spec, weights)


def _slurm(db, config, racks):
    last = min(racks, 14)
    members = [name_of(rack, slot) for rack in range(last - racks // 5, last + 1) for slot in range(1, 9)]
    slurm_settings.enable(db, "ada", EnableRequest(controller=name_of(1, 1), nodes=members))
    lent = members[-(len(members) * 5 // 12) :]
    at_once(db, lending.prepare, config, "otto", LendRequest(nodes=lent))
    for place, id in enumerate(members):
        jobs = 1 + place % 3 if id in lent else 0
        tenancy = ObservedState(connected=True, jobs=jobs, state="MIXED" if jobs else "IDLE+DRAIN")
        slurm.save_report(db, id, SlurmReport(daemons={"slurmd": "active"}, tenancy=tenancy))
        if id in lent:
            slurm.save(db, slurm.member(db, id), phase="lent")
            stored_claims.put(db, handover.claim(id, "otto", "cordon"))
    week = {"days": "mon-fri", "opens": "20:00", "closes": "07:00", "zone": "Europe/Berlin"}
    at_once(
        db, schedules.prepare_put, config, "otto", ScheduleRequest(name="nights", nodes=members[:4], **week)
    )


def _spread(count, typical):
    shares = [math.exp(-(math.log(bound / typical) ** 2)) for bound in (*BOUNDS, 600)]
    return Spread(counts=[round(count * share / sum(shares)) for share in shares], total=count * typical)


def _traffic(db, names, text, minutes):
    owners = {f"search{text}": "ada", "assistant": "otto", "notebook": "uma"}
    made = [
        digest(keys.create(db, "ada", KeyRequest(name=name, account=owner, rpm=6000), admin=True).key)
        for name, owner in owners.items()
    ]
    keys.allow(db, "ada", Allowance(account="uma", rpm=60))
    now, dice, batches = time.time(), random.Random(1), []
    for minute in range(minutes):
        wave, sums, uses = 1.3 + math.sin(minute / 150) + 0.2 * math.sin(minute / 7), {}, []
        for place, name in enumerate(names):
            count = round(wave * dice.uniform(0.9, 1.1) * 900 / (place + 1))
            tokens = {"prompt_tokens": count * 1400, "completion_tokens": count * 310}
            sums[name] = ModelTraffic(
                requests={"ok": count, "limited": count // 30, "failed": count // 5 * (minute % 97 == 20)},
                first_token=_spread(count, 0.1 + wave / 10 * dice.uniform(0.8, 1.2)),
                duration=_spread(count, 3 + wave),
                pace=Pace(
                    served=count,
                    queue_seconds=count * max(wave - 1.5, 0) * 3,
                    engine_seconds=count * (3 + wave),
                    cached_tokens=count * 900,
                    cache_samples=12,
                    cache_sum=12 * wave / 2.8,
                    cache_peak=wave / 2.6,
                    **tokens,
                ),
                **tokens,
            )
            uses.append(KeyUse(key=made[place % 3], model=name, requests=count, **tokens))
        batches.append(Batch(sender="g", number=minute + 1, at=now - minute * 60, usage=uses, models=sums))
    usage.add(db, batches)
    traffic.add(db, batches, now)
    hear_gateway(db)


def _requests(store, model, text):
    senders = {"a": rows.Sender("ada~1", f"search{text}"), "u": rows.Sender("uma~1", "notebook")}
    served = {
        "replica": "coder-4f2a9c",
        "prompt_tokens": 1400,
        "completion_tokens": 310,
        "first_token": 0.4,
        "total": 4.2,
    }
    kinds = [served] * 5 + [
        served | {"queue": 12, "total": 16.5, "retries": 1, "failure": f"coder-77d0be: it hung up{text}"},
        served | {"status": 499, "error": "client_left"},
        served | {"status": 502, "error": "backend_failed"},
        {"status": 429, "error": "rate_limit_exceeded"},
    ]
    now = time.time()
    entries = [logged.entry("au"[n % 2], model, now - 7 * n, **kinds[n % 9]) for n in range(120)]
    with store.request_log.writing() as db:
        rows.add(db, entries, senders, [Gap("backlog", now - 300, now - 200, 1234)])


def _gpu_history(db, total, minutes):
    for minute in range(minutes):
        needed = round(total * (0.5 + 0.3 * math.sin(minute / 230) + 0.03 * math.sin(minute / 17)))
        serving = needed + total // 25
        lent = (total * 0.93 - serving) // 8 * 8
        wanted = round(total * (0.45 + 0.25 * math.sin(minute / 90)))
        at = time.time() - minute * 60
        gpu_history.add(
            db, GpuSample(at=at, total=total, serving=serving, lent=lent, needed=needed, wanted=wanted)
        )


def hear_gateway(db):
    load = {"qwen3-235b": Demand(in_flight=140, queued=3), "coder": Demand(in_flight=52)}
    demand.put(db, "gateway", "g", load, time.time())


def fill(cluster, racks, text="", minutes=30):
    """`text` is added to every name, label, reason and log that may hold it. The accounts must exist."""
    config = cluster.config
    _requests(cluster.store, f"llama-70b{text}", text)
    with cluster.store.writing() as db:
        every = [
            _node(db, rack, slot, text) for rack in range(1, racks + 1) for slot in range(1, PER_RACK + 1)
        ]
        _installs(db, config, every, text)
        _slurm(db, config, racks)
        _gpu_history(db, racks * PER_RACK * 8, minutes)
        names = [f"llama-70b{text}", "qwen3-235b", "coder", "gemma-27b"]
        _model(db, names[0], "meta-llama/Llama-3.3-70B-Instruct", racks * 4, gpus=4, gpu_class="h100")
        _model(db, names[1], "Qwen/Qwen3-235B-A22B", racks // 2, gpus=8, nodes=2, keep_within="rack")
        _model(db, names[2], "Qwen/Qwen3-Coder-30B-A3B-Instruct", racks * 2, gpus=2)
        _model(db, names[3], "google/gemma-3-27b-it", racks * 2 + 1, gpus=1)
        _model(db, "deepseek-v3", "deepseek-ai/DeepSeek-V3", 1, gpus=8, gpu_class="b200")
        stored.reconcile(db, cluster)
        # The Log page dials a replica's runner, so each is at a closed port on loopback.
        ready = stored.READY.model_copy(update={"port": free_port()})
        for replica in replicas.every(db):
            for node in replica.nodes:
                replicas.set_status(db, replica.id, node, ready)
            replicas.route(db, replica.id)
        _model(db, "finetune", "example/finetune", 1, gpus=1)
        stored.reconcile(db, cluster)
        (doomed,) = replicas.of_model(db, "finetune")
        status = RunnerStatus(state="failed", runner_pid=1, port=ready.port, log_tail=LOG + text, restarts=3)
        replicas.set_status(db, doomed.id, doomed.nodes[0], status)
        replica_failures.fail(db, doomed.id, f"the engine exited with status 1{text}", 3600)
        stored.reconcile(db, cluster)
        for replica in replicas.every(db):
            operations.note_progress(db, Progress(id=f"replica/{replica.id}", step=replica.phase))
        reason = f"cooling work{text}"
        facility.hold(
            db, config, "otto", HoldRequest(domain="rack:r10" if racks > 10 else "rack:r2", reason=reason)
        )
        drains.drain(db, config, "otto", name_of(1, 7), DrainRequest(reason=f"a new fan{text}"))
        nodes.set_presence(db, name_of(1, 4), "lost")
        for each in operations.unseen(db):
            operations.acknowledge(db, each.id)
        _traffic(db, names, text, minutes)
