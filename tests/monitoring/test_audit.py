"""Every route that can change something, held to recording it, and to planning outside its write."""

import hashlib
import json
import re
from dataclasses import replace
from functools import partial

import pytest
from fastapi.routing import iter_route_contexts
from sqlalchemy import select, text
from sqlalchemy.exc import IntegrityError

from llmgw.artifacts import weights
from llmgw.artifacts.cache import key_of
from llmgw.clients.notify import Receiver
from llmgw.config.sso import SsoSettings
from llmgw.control.nodes import onboarding
from llmgw.proto.calls import Progress
from llmgw.proto.doctor import FabricSuggestion
from llmgw.proto.events import SYSTEM, EventQuery
from llmgw.proto.gpu_faults import GpuFault
from llmgw.proto.onboarding import AddRequest, onboard_ref
from llmgw.proto.reports import FEATURES, Gpu
from llmgw.proto.slurm_node import Hardware, SlurmReport
from llmgw.security import keys
from llmgw.store import events, operations, restores, slurm
from llmgw.store.tables import metadata
from tests.monitoring import busy
from tests.support.admin import Listener, csrf_in
from tests.support.stored import WEIGHTS, reconcile, serve_all
from tests.support.write_guard import forbid_planning_in_writes

SECRET = "hush-9f3a-correct-horse"
CHAT = {
    "name": "chat",
    "source": WEIGHTS.source,
    "profiles": [busy.PROFILE | {"args": ["--hf-token", SECRET]}],
}
REMOTE = {"name": "remote", "endpoints": [f"http://127.0.0.1:1/{SECRET}/v1"], "api_key": SECRET}
NIGHT = {
    "name": "night",
    "nodes": ["gpu-lent"],
    "days": "mon",
    "opens": "20:00",
    "closes": "07:00",
    "zone": "UTC",
}
CSR = keys.signing_request(keys.new_key(), "new")
STRAY = b"a file in the cache"
STRAY_ID = key_of("unknown", "unknown", [hashlib.sha256(STRAY).hexdigest()])[:12]
BOTH = {"nodes": ["gpu-sick", "gpu-held"]}
ROLL = {"nodes": ["gpu-sick"], "run": {"name": "update.sh", "text": f"echo {SECRET}"}}
READS = [
    ("POST /logs", None, {"target": busy.ODD}),
    ("POST /facility/hold", None, {"domain": "rack:r1", "drain": True, "dry_run": True}),
    ("POST /nodes/{id}/drain", "gpu-serving", {"dry_run": True}),
    ("POST /slurm/lend", None, {"nodes": ["gpu-held"], "dry_run": True}),
    ("POST /apply", None, {"models": [REMOTE], "dry_run": True}),
    ("POST /upgrade", None, {"all": True, "dry_run": True}),
    ("POST /roll", None, ROLL | {"dry_run": True}),
    ("POST /cache/prune", None, {"dry_run": True}),
    ("POST /cache/remove", None, {"ids": [STRAY_ID], "dry_run": True}),
]
CHANGES = [
    # The route, its parameter, its body, and words that its record must have.
    ("POST /restore/confirm", None, {"digest": key_of([])}, "confirmed the restore"),
    ("POST /nodes/issue", None, {"node": "new", "csr": CSR}, "certificate for node new"),
    ("POST /nodes/fabrics", None, {"address": "127.0.0.9", "names": {"ib-a": "east"}}, "mlx5_0: east"),
    ("POST /nodes/add", None, {"addresses": ["127.0.0.8"]}, "127.0.0.8"),
    ("POST /operations/cancel", None, {"id": "onboard/127.0.0.8"}, "cancelled onboard/127.0.0.8"),
    ("POST /upgrade", None, {"all": True, "releases": f"http://u:{SECRET}@127.0.0.1:1"}, "upgrading all"),
    ("POST /upgrade/cancel", None, None, "cancelled the upgrade"),
    ("POST /roll", None, ROLL, "update.sh has sha256"),
    ("POST /roll/cancel", None, None, "cancelled the roll"),
    ("DELETE /nodes/{id}", "gpu-lost", None, "removed node gpu-lost"),
    ("POST /nodes/{id}/cordon", "gpu-sick", {"reason": "fan"}, "cordoned gpu-sick: fan"),
    ("POST /nodes/{id}/drain", "gpu-sick", {"deadline": "5m"}, "draining gpu-sick (deadline 5m)"),
    ("POST /nodes/{id}/uninstall", "gpu-sick", None, "uninstalling node gpu-sick"),
    ("POST /nodes/{id}/uncordon", "gpu-sick", None, "uncordoned gpu-sick"),
    ("POST /nodes/{id}/labels", "gpu-sick", {"set": {"team": "cv"}}, "team=cv"),
    ("POST /nodes/{id}/engine-build", "gpu-sick", {"engine": "llamacpp", "build": "cpu"}, "build cpu"),
    ("POST /nodes/accept-gpus", None, {"nodes": ["gpu-sick"]}, "accepting the GPUs of gpu-sick"),
    ("POST /nodes/repair", None, {"nodes": ["gpu-xid"]}, "began the maintenance of gpu-xid"),
    ("POST /nodes/cordon", None, BOTH, "cordoned gpu-held"),
    ("POST /nodes/drain", None, BOTH, "draining gpu-held"),
    ("POST /nodes/uninstall", None, {"nodes": ["gpu-sick"]}, "uninstalling node gpu-sick"),
    ("POST /nodes/uncordon", None, BOTH, "uncordoned gpu-held"),
    ("POST /nodes/labels", None, BOTH | {"set": {"team": "nlp"}}, "labelled gpu-held"),
    ("POST /nodes/engine-build", None, BOTH | {"engine": "llamacpp", "build": "auto"}, "for gpu-held"),
    ("POST /facility/hold", None, {"domain": "rack:r3", "reason": "PDU"}, "held rack:r3: PDU"),
    ("POST /facility/release", None, {"domain": "rack:r3"}, "released rack:r3"),
    ("POST /facility/budget", None, {"domain": "rack:r3", "power": "9kW"}, "rack:r3 to 9 kW"),
    ("POST /apply", None, {"models": [REMOTE]}, "created model remote"),
    ("POST /apply", None, {"models": [CHAT], "may_interrupt": True}, "updated model chat"),
    ("POST /apply", None, {"models": [CHAT], "may_interrupt": True}, "reapplied model chat"),
    ("POST /apply", None, {"models": [CHAT], "may_interrupt": True, "stage": True}, "staging"),
    ("POST /desired-state", None, {"models": [REMOTE | {"slots": 2}]}, "1 change: ~model remote"),
    ("POST /rollback", None, {"model": "chat", "may_interrupt": True}, "rolled model chat back"),
    ("POST /restart", None, {"name": "chat", "may_interrupt": True}, "restarting chat-"),
    ("POST /rebalance", None, None, "spread"),
    ("POST /scale", None, {"model": "chat", "replicas": 2}, "from 1 to 2"),
    ("DELETE /models/{model}", "remote", None, "deleted model remote"),
    ("POST /notify/test", None, None, "sent a sample notification"),
    ("POST /cache/prune", None, {}, "pruned the cache"),
    ("POST /cache/remove", None, {"ids": [STRAY_ID]}, "removed from the cache"),
    ("POST /slurm/lend", None, {"nodes": ["gpu-held"]}, "could not lend gpu-held"),
    ("POST /slurm/lend", None, {"nodes": ["gpu-lent"], "force": True}, "lending gpu-lent to Slurm (force)"),
    ("POST /slurm/reclaim", None, {"nodes": ["gpu-lent"]}, "reclaiming gpu-lent"),
    ("POST /slurm/auto", None, {"notice": "5m"}, "5m of notice"),
    ("DELETE /slurm/auto", None, None, "Lending by demand is off"),
    ("POST /slurm/schedules", None, NIGHT, "night: mon from 20:00 to 07:00 UTC"),
    ("DELETE /slurm/schedules/{name}", "night", None, "deleted the schedule night"),
    ("POST /slurm/nodes", None, {"add": ["gpu-sick"]}, "+gpu-sick"),
    ("POST /slurm/shared", None, {"shared": {"path": "/shared"}}, "/shared"),
    ("POST /slurm/users", None, {"users": "llmgw"}, "users"),
    ("POST /slurm/config", None, {"text": "MaxArraySize=50"}, "check the site's settings"),
    ("DELETE /slurm/config", None, None, "Removing the site's settings"),
    ("POST /uid-range", None, {"first": 5000, "last": 5999}, "from 5000 to 5999"),
    ("POST /slurm/containers", None, {"on": False}, "containers off"),
    ("POST /slurm/enable", None, {"controller": "gpu-serving", "all_nodes": True}, "enabled Slurm"),
    ("POST /slurm/disable", None, None, "disabling Slurm"),
    ("POST /keys", None, {"name": "app"}, "created key app"),
    ("POST /groups", None, {"name": "lab", "budget": "5M/day"}, "added group lab: all models; tokens 5M/day"),
    ("POST /keys/change", None, {"name": "app", "rpm": 5}, "changed key app of ada: rpm 5"),
    ("POST /groups/remove", None, {"name": "lab"}, "removed group lab"),
    ("DELETE /keys/{name}", "app", None, "revoked key app"),
    ("POST /keys", None, {"name": "leaked"}, "created key leaked"),
    ("POST /keys/revoke", None, {"which": "leaked"}, "revoked key leaked"),
    ("POST /key-allowances", None, {"account": "uma", "keys": 2}, "uma"),
    ("POST /key-allowances/remove", None, {"account": "uma"}, "removed the allowance of uma"),
    ("POST /accounts", None, {"login": "bob"}, "added account bob"),
    ("POST /accounts/{login}", "bob", {"role": "operator"}, "role to operator"),
    ("POST /passwords/{login}", "bob", {"password": SECRET}, "set the password of bob"),
    ("DELETE /passwords/{login}", "bob", None, "removed the password of bob"),
    ("POST /identities/{login}", "bob", {"subject": "b-1"}, "linked bob to the subject b-1"),
    ("DELETE /identities/{login}", "bob", None, "made bob a local account"),
    ("POST /tokens", None, {"name": "ci", "account": "bob"}, "token ci for bob"),
    ("POST /tokens", None, {"name": "leaked", "account": "bob"}, "token leaked for bob"),
    ("POST /tokens/revoke", None, {"which": "leaked", "account": "bob"}, "token leaked of bob"),
    ("DELETE /tokens/{name}", "ci?account=bob", None, "token ci of bob"),
    ("POST /sign-in-links", None, {"account": "bob"}, "link for bob"),
    ("DELETE /sessions/{login}", "bob", None, "session of bob"),
    ("DELETE /accounts/{login}", "bob", None, "removed account bob"),
    ("POST /me/ssh-keys", None, {"ssh_keys": []}, "ssh keys"),
    ("POST /passwords/{login}", "ada", {"password": SECRET}, "set the password of ada"),
    ("POST /me/password", None, {"current": SECRET, "password": SECRET + "-2"}, "password of ada"),
]
PASSWORD = {"password": SECRET, "again": SECRET}
FORMS = {
    "confirm-restore": {},
    "cancel": {"id": "onboard/127.0.0.9"},
    "engine-build": {"nodes": "gpu-sick", "engine": "llamacpp", "build": "cpu"},
    "accept-gpus": {"nodes": "gpu-sick"},
    "hold": {"domain": "rack:r3"},
    "release": {"domain": "rack:r3"},
    "cordon": {"nodes": "gpu-sick"},
    "drain": {"nodes": "gpu-sick"},
    "uncordon": {"nodes": "gpu-sick"},
    "label": {"nodes": "gpu-sick", "labels": "team=cv"},
    "remove-node": {"node": "gpu-lost"},
    "deploy": {"name": "other", "source": WEIGHTS.source},
    "apply": {"yaml": json.dumps({"models": [CHAT]}), "may_interrupt": "on"},
    "rollback": {"model": "chat", "may_interrupt": "on"},
    "restart": {"name": "chat", "may_interrupt": "on"},
    "rebalance": {},
    "scale": {"model": "chat", "replicas": "2"},
    "delete-model": {"model": "other"},
    "reclaim": {"nodes": "gpu-lent"},
    "lend": {"nodes": "gpu-lent"},
    "auto-on": {},
    "auto-off": {},
    "schedule": NIGHT,
    "delete-schedule": {"name": "night"},
    "create-key": {"name": "app"},
    "add-group": {"name": "lab"},
    "edit-group": {"name": "lab", "budget": "5M/day"},
    "edit-key": {"name": "app", "account": "ada", "rpm": "5"},
    "remove-group": {"name": "lab"},
    "revoke-key": {"name": "app"},
    "allow-keys": {"account": "uma", "keys": "2"},
    "disallow-keys": {"account": "uma"},
    "add-account": {"login": "bob", "role": "user"},
    "edit-account": {"login": "bob", "role": "viewer"},
    "ssh-keys": {"login": "bob"},
    "set-password": {"login": "bob"} | PASSWORD,
    "invite": {"login": "bob"},
    "end-sessions": {"login": "bob"},
    "create-token": {"account": "bob", "name": "ci"},
    "revoke-token": {"account": "bob", "name": "ci"},
    "remove-account": {"login": "bob"},
    "first-password": PASSWORD,
    "password": PASSWORD | {"current": SECRET},
    "sign-out": {},
    "sign-in": {"login": "ada", "password": SECRET},
}
INFERENCE = "/admin/playground"
"""It changes nothing, and is counted in the usage."""
REFUSE = "CREATE TRIGGER refuse BEFORE INSERT ON events BEGIN SELECT RAISE(ABORT, 'no record'); END"


@pytest.fixture
def listener(filled, monkeypatch, cheap_hashes):
    monkeypatch.setattr(weights, "pin", lambda *_: WEIGHTS)
    monkeypatch.setattr(Receiver, "send", lambda *_: None)
    filled.config.notify.append("json://127.0.0.1/")
    filled.cache.put("stray", STRAY)
    with filled.store.writing() as db:
        reconcile(db, filled)
        serve_all(db)
        sick = Gpu(index=0, fault=GpuFault(remedy="reset", cause="Xid 48"), unusable="it needs a reset")
        busy.machine(db, "gpu-xid", "r4", gpus=[sick], features=FEATURES, own_unit=True)
        hardware = Hardware(hostname="any", cpus=2, memory_mib=1000, version="24.11.5")
        for id in ("gpu-serving", "gpu-lent"):
            slurm.save_report(db, id, SlurmReport(hardware=hardware, key_number=0))
        restores.begin(db, 0.0, [])
        onboarding.add(db, "ann", AddRequest(addresses=["127.0.0.9"]))
        asked = FabricSuggestion(name="ib-a", adapters=["mlx5_0"], identity="one", description="")
        operations.note_progress(
            db, Progress(id=onboard_ref("127.0.0.9").id, step="asking", question=[asked])
        )
    forbid_planning_in_writes(filled.store, monkeypatch)
    sso = SsoSettings(issuer="http://127.0.0.1:1", client_id="llmgw", client_secret="unused")
    return Listener(replace(filled, config=filled.config.model_copy(update={"sso": sso}))).with_accounts()


def contents(store):
    """Without what any request may touch: a token's last use, and the count of tries at a password."""
    with store.reading() as db:
        return {
            name: db.execute(select(*(c for c in table.c if c.name != "used_at"))).all()
            for name, table in metadata.tables.items()
            if "attempt" not in name
        }


def trail(store, after=0):
    with store.reading() as db:
        return events.find(db, EventQuery(after=after, limit=1000))


def changing_routes(app):
    return {
        f"{method} {route.path.removeprefix('/api/v1').replace(':path', '')}"
        for route in iter_route_contexts(app.routes)
        for method in (route.methods or set()) - {"GET", "HEAD"}
        if not route.path.startswith("/temporal/") and route.path != INFERENCE
    }


def test_every_route_that_is_not_a_get_is_tried_here(state):
    routes = {route.replace("/dry-run", "") for route in changing_routes(Listener(state).app)}
    assert routes == {each[0] for each in READS + CHANGES} | {f"POST /admin/{form}" for form in FORMS}


async def recorded(store, route, send):
    """Sends it to a store that refuses every record, which must then be unchanged, and sends it again."""
    before, last = contents(store), trail(store)[-1].id
    await store.write(lambda db: db.execute(text(REFUSE)))
    with pytest.raises(IntegrityError):
        answer = await send()
        pytest.fail(f"{route} records nothing: {answer.status_code} {answer.text[-2000:]}")
    assert contents(store) == before, f"{route} records outside its transaction"
    await store.write(lambda db: db.execute(text("DROP TRIGGER refuse")))

    answer = await send()
    assert not answer.is_error, f"{route}: {answer.text}"
    own = [each for each in trail(store, last) if each.author != SYSTEM]
    assert {each.author for each in own} == {"ada"}, route
    return answer, "\n".join(each.what for each in own)


async def test_each_change_is_recorded_under_its_callers_name_or_does_not_happen(listener):
    store, secrets = listener.cluster.store, [SECRET, *listener.tokens.values()]
    async with listener.api("ada") as api:
        for route, parameter, body, words in CHANGES:
            method, path = route.split()
            has_dry_run = f"{method} /dry-run{path}" in changing_routes(listener.app)
            path = path.format(id=parameter, name=parameter, login=parameter, model=parameter)
            if has_dry_run:
                before, tried = contents(store), await api.request(method, f"/dry-run{path}", json=body)
                assert tried.is_success and contents(store) == before, f"the dry run of {route}: {tried.text}"
                assert tried.json()["summary"] and not tried.json()["operations"], route
            answer, what = await recorded(store, route, partial(api.request, method, path, json=body))
            assert words in what, route
            made = answer.json() if isinstance(answer.json(), dict) else {}
            secrets += [made[name].rpartition("=")[2] for name in ("key", "token", "path") if name in made]
    assert len(secrets) == 1 + len(listener.tokens) + 5
    assert [secret for secret in secrets if secret in str(trail(store))] == []


async def test_so_is_each_change_from_the_dashboard(listener):
    store, browser = listener.cluster.store, await listener.browser("ada")
    for form, values in FORMS.items():
        path = f"/admin/{form}"
        page = await browser.get(path)
        values = values | {"csrf": csrf_in(page)} if form == "sign-in" else values
        if 'id="rehearse"' in page.text:
            before, rehearsal = contents(store), await browser.post(path, data=values)
            assert rehearsal.is_success and contents(store) == before, f"the dry run of {form}"
            values = values | {"confirm": re.search(r'name="confirm" value="(\w+)"', rehearsal.text)[1]}
        await recorded(store, path, partial(browser.post, path, data=values))
    assert SECRET not in str(trail(store))


async def test_reads_dry_runs_and_refusals_change_and_record_nothing(listener):
    before = contents(listener.cluster.store)
    async with listener.api("ada") as api:
        for route, id, body in READS:
            assert (await api.post(route.split()[1].format(id=id), json=body)).status_code == 200, route
        assert (await api.post("/facility/release", json={"domain": "rack:r1"})).status_code == 409
    assert contents(listener.cluster.store) == before


@pytest.mark.parametrize(
    ("path", "recorded"),
    [
        ("workflows/facility/signal/hold", ["sent signal hold to facility through Temporal's web UI"]),
        ("workflows/slurm%2Fquery/terminate", ["sent terminate to slurm/query through Temporal's web UI"]),
        ("workflows/facility/query/progress", []),
        ("schedules/x", ["sent POST /temporal/api/v1/namespaces/n/schedules/x through Temporal's web UI"]),
    ],
)
async def test_what_an_admin_sends_through_temporals_ui_is_recorded_under_their_name(state, path, recorded):
    listener = Listener(state).with_accounts()
    last = trail(state.store)[-1].id
    async with listener.visitor(headers={"Authorization": f"Bearer {listener.tokens['ada']}"}) as client:
        await client.post(f"/temporal/api/v1/namespaces/n/{path}", json={"input": SECRET})
    assert [(each.author, each.what) for each in trail(state.store, last)] == [("ada", w) for w in recorded]
