"""What the benchmark asks for: every action of the catalog, and the planner's own commits.

A case is named after its action, and further words tell several apart. One with `dry` is a dry run. One that ends in
`all` acts on the whole site, so its write may cost ten times as much on ten times the site.
"""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sqlalchemy import delete, update

from benchmarks.costs.site import spec
from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.control.cache.survey import survey
from llmgw.control.maintenance import facility
from llmgw.control.models import changes
from llmgw.control.planning import reconcile
from llmgw.control.restore import waiting
from llmgw.engines.vllm import builds as vllm
from llmgw.proto.accounts import Caller
from llmgw.proto.actions.catalog import ACTIONS
from llmgw.proto.calls import Progress
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.gpu_faults import GpuFault
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.models import ModelSpec
from llmgw.proto.onboarding import onboard_ref
from llmgw.proto.reports import InstalledEngine, NodeReport
from llmgw.proto.weights import Weights
from llmgw.security import keys
from llmgw.store import nodes, operations, power_budgets, restores, tables
from llmgw.store.tables.groups import groups
from llmgw.store.tables.traffic import api_keys
from tests.support import stored

BY_NAME = {action.name: action for action in ACTIONS}
PASSWORD = "plum violin harbour"
SOURCE = stored.WEIGHTS.source


class Case(NamedTuple):
    """A request, and what must come before it: the names of other cases, or functions of a write transaction."""

    request: dict | Callable
    after: Sequence[str | Callable] = ()
    caller: str = "admin"


def no_slurm(db, _):
    for table in (tables.slurm_members, tables.slurm_settings, tables.slurm_reports):
        db.execute(delete(table))
    db.execute(delete(tables.operations).filter_by(kind="SlurmHandover"))


def no_models(db, _):
    for table in (tables.shards, tables.replicas, tables.models):
        db.execute(delete(table))


def group_not_set_up(db, _):
    db.execute(delete(groups))
    db.execute(update(api_keys).values(group=None))


def own_keys(db, _):
    db.execute(update(api_keys).values(origin="owner"))


def sick(db, site):
    for id in site.rack:
        node = nodes.get(db, id)
        first, *others = node.machine.gpus
        first = first.model_copy(update={"fault": GpuFault(remedy="reset", cause="Xid 79")})
        machine = node.machine.model_copy(update={"gpus": [first, *others]})
        nodes.save(db, node.model_copy(update={"machine": machine}))


def lost(db, site):
    nodes.set_presence(db, site.rack[0], "lost")


def asks_for_a_name(db, _):
    question = [FabricSuggestion(name="ib", adapters=["mlx5_0"], identity="one", description="")]
    operations.note_progress(db, Progress(id=onboard_ref("127.2.0.1").id, step="asks", question=question))


def restored(db, site):
    """Every node has reported, and none has the replicas of the backup."""
    waiting.begin(db, time.time())
    for node in nodes.every(db):
        restores.hold_report(db, node.id, NodeReport(machine=node.machine, shards={}), "", confirmed=False)


def seen_differences(site):
    with site.cluster.store.reading() as db:
        return {"digest": waiting.view(db).digest}


def unused_file(site):
    site.cluster.cache.put("unused", b"unused")
    return {"ids": [item.entry.id for item in survey(site.cluster, to_list=True) if not item.entry.needed_by]}


def large_model(db, site):
    """A fifth as many replicas as nodes."""
    stored.add_model(db, **spec(0, site.size // 5))
    stored.reconcile(db, site.cluster)
    stored.serve_all(db)


def whole_file(site):
    return {
        "models": [spec(number, 21, source=SOURCE) for number in range(site.size // 10)],
        "labels": {id: {"team": "nlp"} for id in site.nodes},
    }


def cases(site):
    rack, everywhere, user = {"nodes": site.rack}, {"nodes": site.nodes}, {"login": "u1"}
    key, token = {"name": "key", "account": "u1"}, {"name": "laptop", "account": "u1"}
    update_m0 = {"models": [spec(0, 20, source=SOURCE, context=2048)]}
    window = {"name": "nights", "days": "mon-fri", "opens": "20:00", "closes": "07:00", "zone": "UTC"}
    team, build = {"set": {"team": "nlp"}}, {"engine": "vllm", "build": "none"}
    every_model = [spec(number, 20, source=SOURCE, context=2048) for number in range(site.size // 10)]
    return {
        "cordon": Case(rack),
        "cordon all": Case(everywhere),
        "uncordon": Case(rack, ["cordon"]),
        "uncordon all": Case(everywhere, ["cordon all"]),
        "drain": Case(rack),
        "drain dry": Case(rack),
        "drain all": Case(everywhere),
        "label": Case(rack | team),
        "label all": Case(everywhere | team),
        "hold": Case({"domain": "rack:r1", "drain": True}),
        "hold booked": Case({"domain": "rack:r1", "drain": True, "at": "+2h"}),
        "hold all": Case({"domain": "site:s", "drain": True}),
        "release": Case({"domain": "rack:r1"}, ["hold"]),
        "release all": Case({"domain": "site:s"}, ["hold all"]),
        "set_power_budget": Case({"domain": "rack:r1", "power": "60kW"}),
        "repair": Case(rack, [sick]),
        "accept_gpus": Case(rack, [sick]),
        "issue_certificate": Case({"node": "new", "csr": keys.signing_request(keys.new_key(), "new")}),
        "add_nodes": Case({"addresses": [f"127.2.0.{number}" for number in range(1, 11)]}),
        "name_fabrics": Case({"address": "127.2.0.1", "names": {"ib": "ib"}}, ["add_nodes", asks_for_a_name]),
        "remove_node": Case({"id": site.rack[0]}, [lost]),
        "uninstall_node": Case(rack),
        "choose_build": Case(rack | build),
        "choose_build all": Case(everywhere | build),
        "upgrade_nodes all": Case({"all": True}),
        "cancel_upgrade all": Case({}, ["upgrade_nodes all"]),
        "roll_nodes all": Case({"all": True, "reboot": True}),
        "cancel_roll all": Case({}, ["roll_nodes all"]),
        "apply": Case(update_m0),
        "apply all": Case({"models": every_model}),
        "apply dry": Case({"models": [spec(0, site.size // 5, source=SOURCE, context=2048)]}, [large_model]),
        "scale": Case({"model": "m0", "replicas": 30}),
        "scale dry": Case({"model": "m0", "replicas": 30}),
        "rollback": Case({"model": "m0"}, ["apply"]),
        "delete_model": Case({"model": "m0"}),
        "apply_file": Case(update_m0),
        "apply_file all": Case(whole_file),
        "apply_file accounts all": Case(
            {"accounts": [{"login": f"new-{each}", "groups": ["all"]} for each in site.logins]}
        ),
        "restart": Case({"name": "m0"}),
        "rebalance": Case({}),
        "enable all": Case({"controller": site.nodes[0], "all_nodes": True}, [no_slurm]),
        "disable all": Case({}),
        "change_nodes": Case({"remove": site.rack}),
        "set_shared_path": Case({"shared": {"path": "/shared"}}),
        "set_users": Case({"users": "site"}),
        "set_containers": Case({"on": False}),
        "set_config": Case({"text": "MaxJobCount=20000\n"}),
        "remove_config": Case({}, ["set_config"]),
        "lend": Case(rack),
        "lend all": Case({"nodes": site.nodes[1:], "force": True}, [no_models]),
        "reclaim": Case(rack, ["lend"]),
        "reclaim all": Case({"nodes": site.nodes[1:]}, ["lend all"]),
        "set_schedule": Case(rack | window),
        "delete_schedule": Case({"name": "nights"}, ["set_schedule"]),
        "auto_on": Case({}),
        "auto_off": Case({}, ["auto_on"]),
        "create_key": Case({"name": "new"}),
        "change_key": Case(key | {"rpm": 10}),
        "revoke_any_key": Case({"which": "key", "account": "u1"}),
        "revoke_key": Case(key),
        "set_allowance": Case({"account": "*", "rpm": 10}),
        "set_allowance all": Case({"account": "*", "rpm": 10}, [own_keys]),
        "remove_allowance": Case({"account": "*"}, ["set_allowance"]),
        "add_account": Case({"login": "new"}),
        "set_uid_range": Case({"first": 100_000, "last": 200_000}),
        "change_account": Case(user | {"role": "viewer"}),
        "set_own_ssh_keys": Case({"ssh_keys": []}, caller="u1"),
        "remove_account": Case(user),
        "set_password": Case(user | {"password": PASSWORD}),
        "remove_password": Case(user, ["set_password"]),
        "change_own_password": Case(
            {"current": PASSWORD, "password": PASSWORD[::-1]}, ["set_password"], "u1"
        ),
        "end_sessions": Case(user),
        "create_token": Case(token),
        "revoke_any_token": Case({"which": "laptop", "account": "u1"}, ["create_token"]),
        "revoke_token": Case(token, ["create_token"]),
        "create_sign_in_link": Case({}),
        "set_group": Case({"name": "new"}),
        "set_group all": Case({"name": "all"}, [group_not_set_up]),
        "remove_group all": Case({"name": "all"}),
        "link_account": Case(user | {"subject": "one"}),
        "unlink_account": Case(user, ["link_account"]),
        "cancel_operation": Case({"id": "hold/rack:r1"}, ["hold"]),
        "prune_cache": Case({}),
        "remove_from_cache": Case(unused_file),
        "confirm_restore all": Case(seen_differences, [restored]),
        "send_sample_notification": Case({}),
    }


def scaled(factor, models=None):
    def scale(db, site):
        for number in range(models or site.size // 10):
            changes.scale(db, "admin", f"m{number}", round(20 * factor))

    return scale


def site_held(db, site):
    facility.hold(db, site.cluster.config, "admin", HoldRequest(domain="site:s", drain=True))


PLANS = {
    "plan one start": scaled(1.05, 1),
    "plan starts all": scaled(1.5),
    "plan overtaken all": scaled(1.5),
    "plan stops all": scaled(0),
    "plan drains all": site_held,
}
"""The changes after which the planner's turn is measured."""


def capped(db, site):
    """Every rack and every feed reaches its cap before its GPUs run out."""
    for kind, size, watts in (("rack:r", 10, 50_000), ("pdu:p", 20, 95_000)):
        for number in range(site.size // size):
            power_budgets.put(db, f"{kind}{number}", watts)


def _replace_models(db, site, weights, replicas, profile):
    """No two have the same profile, so `headroom` cannot use one's answer for another."""
    no_models(db, site)
    for number in range(site.size // 10):
        profiles = [profile(number) | {"memory": f"{16384 + number}MiB"}]
        model = ModelSpec(name=f"x{number}", source=weights.source, replicas=replicas, profiles=profiles)
        stored.at_once(db, changes.prepare_model, "test", model, weights)
    assert not stored.reconcile(db, site.cluster).unplaced
    stored.serve_all(db)


def unlike_models(db, site):
    _replace_models(db, site, stored.WEIGHTS, 20, lambda number: spec(number, 0)["profiles"][0])


def spanning_models(db, site):
    """Each takes 2, 4 or 8 GPUs on each of 2 or 4 nodes, and half of them keep within a rack."""
    for node in nodes.every(db):
        machine = node.machine.model_copy(update={"fabrics": ["ib"]})
        engines = {"vllm": InstalledEngine(version=vllm.DEFAULT_VERSION, supplied=True)}
        nodes.save(db, node.model_copy(update={"machine": machine, "engines": engines}))

    def profile(number):
        shape = {"gpus": (2, 4, 8)[number % 3], "nodes": (2, 4)[number % 2]}
        return shape | {"engine": "vllm", "keep_within": (None, "rack")[number // 2 % 2]}

    _replace_models(db, site, Weights(source="shared:/m", format="safetensors"), 2, profile)


HEADROOMS = {
    "capped": (capped, unlike_models),
    "spanning": (spanning_models,),
    "both": (capped, spanning_models),
}
"""The changes after which `headroom` is measured again."""


def missing(site):
    """The actions that have no case."""
    return BY_NAME.keys() - {name.split()[0] for name in cases(site)}


async def prepared(site, name):
    """Makes what must come first, and gives the case as a coroutine."""
    if name in PLANS:
        await site.cluster.store.write(PLANS[name], site)
        return _plan(site.cluster, overtaken="overtaken" in name)
    case, (action, *words) = cases(site)[name], name.split()
    for step in case.after:
        await (site.cluster.store.write(step, site) if callable(step) else await prepared(site, step))
    given = case.request(site) if callable(case.request) else case.request
    call = Invocation(site.cluster, Caller(case.caller, "admin"), dry="dry" in words)
    return perform(BY_NAME[action], call, BY_NAME[action].request.model_validate(given))


async def _plan(cluster, overtaken):
    proposal = await cluster.store.read(reconcile.propose, cluster.config, time.time())
    assert proposal.plan.start or proposal.plan.stop or proposal.plan.leaving
    if overtaken:
        await cluster.store.write(operations.replan)
    await cluster.store.write(reconcile.commit, proposal)
