"""A restored store meets nodes that have moved on."""

import re
import time
from pathlib import Path

import pytest

import llmgw
from llmgw.activities.node.slurm_machine import SlurmMachine
from llmgw.agent.context import AgentContext
from llmgw.control.access import accounts, keys, personal_tokens, sign_in
from llmgw.control.maintenance import drains
from llmgw.control.nodes import membership
from llmgw.control.restore import found, waiting
from llmgw.control.slurm import cluster as slurm
from llmgw.control.slurm.snapshot import ClusterSnapshot
from llmgw.proto.accounts import NewAccount, TokenRequest
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.keys import KeyRequest
from llmgw.proto.maintenance import DrainRequest
from llmgw.proto.reports import InstalledEngine, Load, Machine, NodeReport, ShardReport
from llmgw.proto.restore import ConfirmRequest
from llmgw.proto.slurm import EnableRequest, UsersRequest
from llmgw.proto.slurm_node import DesiredState, Hardware, ObservedState, SlurmReport, UnixLogin
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder
from llmgw.server.agent_api.intake import Intake
from llmgw.server.rejoin import take_back
from llmgw.store import certificates, claims, replicas, restores, revocations
from llmgw.store import slurm as members
from llmgw.store.nodes import set_presence
from llmgw.util.errors import Refused
from tests.support.admin import ROOT, Listener
from tests.support.slurm_steps import advance_handover
from tests.support.stored import READY, add_model, at_once, reconcile, serve_all

MACHINE = Machine(release="0", address="127.0.0.1", platform="linux-64", glibc="2.36", cpus=1, memory=2**36)
ENGINES = {"llamacpp": InstalledEngine(version="9222")}


def shard(model="chat", **more):
    return ShardReport(**{"model": model, "engine": "llamacpp", "status": READY} | more)


class Site:
    def __init__(self, db, state):
        self.db, self.state = db, state
        for name in ("n1", "n2"):
            certificates.record(db, f"key-{name}", Identity(Role.NODE, name), time.time() + 60)
            self.report(name)
        add_model(db, "chat")
        reconcile(db, state)
        serve_all(db)
        (self.replica,) = replicas.every(db)
        assert self.replica.nodes == ["n1"]
        self.kept = {self.replica.id: shard()}

    def report(self, node, first=True, **sections):
        whole = {"machine": MACHINE, "load": Load(), "engines": ENGINES, "shards": {}} if first else {}
        holder = Holder(Identity(Role.NODE, node), None, f"key-{node}", 0, time.time() + 60)
        Intake(self.state)._store(self.db, holder, NodeReport(**whole | sections), first, None)

    def restore(self):
        waiting.begin(self.db, time.time())

    def paused(self):
        take_back(self.db, self.state)
        return restores.held(self.db).everything

    def confirm(self):
        at_once(self.db, waiting.prepare_confirm, "ann", ConfirmRequest(digest=waiting.view(self.db).digest))
        assert not self.paused()

    def differences(self):
        return [f"{each.node}: {each.what}; {each.then}" for each in waiting.view(self.db).differences]

    def phases(self):
        return {replica.id: replica.phase for replica in replicas.every(self.db)}

    def routed(self):
        return {route.model: {each.id for each in route.replicas} for route in found.table(self.db).routes}

    def with_slurm(self, *logins):
        for login in logins:
            accounts.add(self.db, "ann", NewAccount(login=login))
        slurm.set_users(self.db, "ann", UsersRequest(users="llmgw"))
        slurm.enable(self.db, "ann", EnableRequest(controller="n2", nodes=["n2"]))
        hardware = Hardware(hostname="n2", cpus=1, memory_mib=1, version="22.05")
        self.report("n2", slurm=SlurmReport(hardware=hardware))
        orders = ClusterSnapshot.read(self.db).desired_setup("n2")
        users = [UnixLogin(**dict(user)) for user in orders.users.users]
        return SlurmReport(
            applied=orders.digest, hardware=hardware, accounts=users, tenancy=ObservedState(jobs=0)
        )


@pytest.fixture
def site(db, state):
    return Site(db, state)


def test_it_waits_to_be_confirmed_even_if_every_node_is_heard_and_agrees(site, db):
    met = site.with_slurm("alice")
    site.restore()
    site.report("n1", shards=site.kept)
    assert site.paused()
    assert waiting.view(db).unheard == ["n2"]
    site.report("n2", slurm=met)
    assert (site.paused(), site.differences()) == (True, [])
    site.confirm()
    assert (waiting.view(db).waiting, found.table(db).provisional) == (False, False)
    assert (site.phases(), restores.held(db)) == ({site.replica.id: "serving"}, restores.Held())
    assert members.report(db, "n2").accounts is None


def test_newer_replicas_stay_routed_and_one_of_a_known_model_is_replaced_without_a_gap(site, db, state):
    site.restore()
    site.report("n1")
    site.report("n2", shards={"chat-newer": shard(), "other-newer": shard("other")})
    assert site.differences() == [
        f"n1: replica {site.replica.id} of chat has gone since; another is started, if its model wants one",
        "n2: replica chat-newer of chat is newer than the backup; "
        "it is stopped once chat has the 1 replica that the store wants",
        "n2: replica other-newer of other is newer than the backup; it is stopped",
    ]
    assert site.paused()
    assert site.phases() == {site.replica.id: "serving"}
    assert site.routed() == {"chat": {"chat-newer"}, "other": {"other-newer"}}
    site.confirm()
    assert site.phases() == {site.replica.id: "stopping", "chat-newer": "serving", "other-newer": "stopping"}
    for id in (site.replica.id, "other-newer"):
        replicas.release(db, id)
    first = reconcile(db, state)
    assert (len(first.start), len(first.stop), site.routed()) == (1, 0, {"chat": {"chat-newer"}})
    serve_all(db)
    assert [each.replica for each in reconcile(db, state).stop] == ["chat-newer"]


def test_a_newer_replica_is_not_taken_to_have_the_adapters_of_the_backup(site, db):
    add_model(db, "tuned", adapters={"sql": "shared:/sql.gguf"})
    site.restore()
    site.report("n1", shards=site.kept | {"tuned-newer": shard("tuned")})
    site.report("n2")
    site.confirm()
    _, tuned = found.table(db).routes
    assert [(each.id, each.adapters) for each in tuned.replicas] == [("tuned-newer", ())]


def test_a_newer_replica_is_not_taken_to_run_the_version_of_any_other(site, db):
    (before,) = found.table(db).routes
    site.restore()
    site.report("n1", shards=site.kept | {"chat-newer": shard("chat"), "chat-newest": shard("chat")})
    (chat,) = found.table(db).routes
    versions = {each.id: each.version for each in chat.replicas}
    assert versions.items() > {each.id: each.version for each in before.replicas}.items()
    assert len(set(versions.values())) == 3


def test_a_replica_on_several_nodes_is_routed_at_its_first_rank_and_kept_only_if_whole(site, db):
    site.restore()
    site.report("n1", shards=site.kept | {"both": shard(rank=1, ranks=2), "half": shard(rank=1, ranks=2)})
    site.report("n2", shards={"both": shard(ranks=2)})
    (route,) = found.table(db).routes
    assert [(each.id, each.node) for each in route.replicas] == [(site.replica.id, "n1"), ("both", "n2")]
    site.confirm()
    assert site.phases() == {site.replica.id: "serving", "both": "serving", "half": "stopping"}
    assert replicas.get(db, "both").nodes == ["n2", "n1"]


def test_a_replica_on_several_nodes_that_is_not_kept_is_stopped_on_each_of_them(site, db):
    site.restore()
    site.report("n1", shards=site.kept | {"wide": shard("other", rank=1, ranks=2)})
    site.report("n2", shards={"wide": shard("other", ranks=2)})
    site.confirm()
    assert (site.phases()["wide"], replicas.get(db, "wide").nodes) == ("stopping", ["n2", "n1"])


def test_no_hint_gives_the_command_that_confirms_as_the_way_to_look(site, db):
    site.restore()
    hints = [waiting.view(db).summary, (Path(llmgw.__file__).parents[1] / "deploy/alerts.yml").read_text()]
    with pytest.raises(Refused) as changed:
        at_once(db, waiting.prepare_confirm, "ann", ConfirmRequest(digest="another"))
    site.confirm()
    hints += [str(changed.value), claims.get(db, "n1", "restore").reason]
    assert [re.findall(r"confirm-restore(.*?)`", hint) for hint in hints] == [[" --dry-run"]] * 4


def test_a_confirmation_covers_only_what_was_seen(site, db):
    site.restore()
    site.report("n1", shards=site.kept)
    seen = waiting.view(db)
    site.report("n1", first=False, shards=site.kept | {"other-newer": shard("other")})
    with pytest.raises(Refused, match="have changed"):
        at_once(db, waiting.prepare_confirm, "ann", ConfirmRequest(digest=seen.digest))
    site.confirm()
    assert [claim.owner for claim in claims.on_node(db, "n2")] == ["restore"]
    assert not waiting.view(db).waiting

    # One that the backup knew, and one that it did not.
    for node in ("n2", "n3"):
        site.report(node, shards={f"late-{node}": shard("late")})
    assert not site.paused()
    assert (restores.held(db).nodes, site.routed()["late"]) == ({"n2", "n3"}, {"late-n2", "late-n3"})
    assert "2 nodes differ" in waiting.view(db).summary
    assert "late-n2" not in site.phases()
    site.confirm()
    assert (site.phases()["late-n3"], claims.on_node(db, "n2")) == ("stopping", [])
    assert certificates.owner(db, "key-n3") == Identity(Role.NODE, "n3"), "or it could never renew"
    with pytest.raises(Refused, match="no restore is waiting"):
        site.confirm()


def test_a_late_node_that_agrees_needs_no_confirmation_and_one_that_is_gone_can_be_removed(site, db):
    site.restore()
    site.confirm()
    site.report("n1", shards=site.kept)
    set_presence(db, "n2", "lost")
    membership.remove(db, "ann", "n2")
    assert not site.paused()
    assert (restores.held(db), claims.by_node(db)) == (restores.Held(), {})


def test_a_node_is_news_if_the_lost_store_certified_it_and_not_if_this_one_did(site, db):
    site.restore()
    certificates.record(db, "key-n3", Identity(Role.NODE, "n3"), time.time() + 60)
    site.report("n3")
    site.report("n4")
    assert [(each.node, each.kind) for each in waiting.view(db).differences] == [("n4", "node")]


def test_a_drain_or_an_engine_of_the_backups_time_is_not_brought_back_unasked(site, db, state):
    drains.drain(db, state.config, "ann", "n1", DrainRequest(deadline=1))
    site.restore()
    site.report("n1", shards=site.kept)
    site.report("n2", engines={"llamacpp": InstalledEngine(version="9300")})
    assert [(each.node, each.kind) for each in waiting.view(db).differences] == [
        ("n1", "replica"),
        ("n2", "engine"),
    ]
    assert site.paused()


def test_a_newer_user_is_named_and_keeps_its_uid(site, db):
    met = site.with_slurm("alice", "bob")
    alice, bob = met.accounts
    since = [alice, bob.model_copy(update={"locked": True}), UnixLogin(login="carol", uid=bob.uid + 1)]
    site.restore()
    site.report("n2", slurm=met.model_copy(update={"accounts": since, "applied": "newer"}))
    assert site.differences() == [
        "n2: it has users that the backup lacks: carol; they are locked; their files stay",
        "n2: the backup has users that it has locked or lacks: bob; they can log in",
        "n2: its Slurm files, shared path or users' keys are not the backup's; they are rewritten",
    ]
    assert accounts.add(db, "ann", NewAccount(login="dave")).uid == bob.uid + 2
    assert accounts.add(db, "ann", NewAccount(login="carol", same_person=True)).uid == bob.uid + 1
    assert "carol" not in "".join(site.differences())


def test_an_agent_reports_the_users_and_the_lend_that_it_has_on_disk(site, db, tmp_path):
    site.with_slurm("alice")
    backed_up = db.begin_nested()
    carol = accounts.add(db, "ann", NewAccount(login="carol"))
    orders = ClusterSnapshot.read(db).desired_setup("n2")
    backed_up.rollback()
    node = AgentContext(AgentConfig(node="n2", servers=["127.0.0.1"], data_dir=tmp_path / "n2"))
    SlurmMachine(node)._keep(orders, applied=orders.digest, tried=orders.digest)
    node.runners.ledger.expect(lend := DesiredState(want="open", number=7))
    node.runners.ledger.give_to_slurm(lend)
    sent = NodeReport(slurm=SlurmMachine(node).observe()).model_dump_json(exclude_none=True)
    site.restore()
    site.report("n2", slurm=NodeReport.model_validate_json(sent).slurm)
    assert site.differences()[:2] == [
        "n2: it was lent to Slurm after the backup; it is taken back once its jobs have ended",
        "n2: it has users that the backup lacks: carol; they are locked; their files stay",
    ]
    assert accounts.add(db, "ann", NewAccount(login="dave")).uid == carol.uid + 1


def test_a_user_who_was_added_again_before_any_node_reported_its_uid_is_named(site, db):
    met = site.with_slurm()
    site.restore()
    uid = accounts.add(db, "ann", NewAccount(login="carol", same_person=True)).uid
    site.report("n2", slurm=met.model_copy(update={"accounts": [UnixLogin(login="carol", uid=uid + 1)]}))
    assert (
        "n2: it has users with another uid than the store's: carol; they are locked there"
        in site.differences()
    )


def test_a_newer_lend_is_not_promised_its_jobs_when_confirming_would_end_them(site, db, state):
    lent = ObservedState(slurm_has_it=True, number=7, jobs=1)
    without_slurm = db.begin_nested()
    site.restore()
    site.report("n2", slurm=SlurmReport(applied="newer", tenancy=lent))
    assert "its jobs are lost unless `llmgw ctl slurm enable` comes first" in site.differences()[0]
    without_slurm.rollback()

    met = site.with_slurm()
    drains.drain(db, state.config, "ann", "n2", DrainRequest(deadline=0))
    site.restore()
    site.report("n2", slurm=met.model_copy(update={"tenancy": lent}))
    (difference,) = site.differences()
    assert re.search("its jobs are requeued from .* for the drain by operator", difference)
    site.confirm()
    assert advance_handover(db, "n2").desired.requeue


@pytest.mark.parametrize(
    ("was_lent", "is_lent", "words", "want"),
    [
        (False, True, "was lent", "ours"),
        (True, False, "was taken back", "open"),
        (True, True, "changed", "open"),
    ],
)
def test_a_lend_is_left_until_confirmed_and_then_outnumbers_the_ledger(
    site, db, was_lent, is_lent, words, want
):
    met, ahead = site.with_slurm(), int(time.time() * 1000) + 10**9
    if was_lent:
        members.save(db, members.member(db, "n2"), phase="lent", posture=DesiredState(want="open", number=5))
    site.restore()
    before, tenancy = (
        members.member(db, "n2"),
        ObservedState(slurm_has_it=is_lent, number=ahead, jobs=int(is_lent)),
    )
    site.report("n2", slurm=met.model_copy(update={"tenancy": tenancy}))
    (difference,) = site.differences()
    assert words in difference
    assert members.member(db, "n2") == before
    site.confirm()
    posture = advance_handover(db, "n2").desired
    assert (posture.want, posture.requeue, posture.number > ahead) == (want, False, True)


async def test_the_dashboard_says_that_a_restore_waits(state):
    with state.store.writing() as db:
        Site(db, state).restore()
    page = await (await Listener(state).browser()).get("/admin")
    assert "a restore waits, and no operation runs: 2 not heard from yet" in page.text


@pytest.mark.parametrize(
    ("marks", "served"),
    [({}, False), ({"n1": 0}, True), ({"n1": 0, "n2": 1}, False), ({"n1": 1}, False)],
    ids=["unknown", "nothing revoked", "one node knows better", "revoked since"],
)
def test_a_new_gateway_gets_the_backups_keys_only_if_the_nodes_know_of_no_revocation(site, db, marks, served):
    def routed():
        return [key.name for key in found.table(db).keys]

    keys.create(db, "admin", KeyRequest(name="old"), admin=True)
    revocations.ensure_mark(db)
    mark = revocations.mark(db)
    site.restore()
    keys.create(db, "admin", KeyRequest(name="new"), admin=True)
    for node, off_by in marks.items():
        waiting.hear_mark(db, node, mark + off_by)
    assert routed() == (["old", "new"] if served else ["new"])
    assert waiting.view(db).keys_withheld != served
    site.confirm()
    assert routed() == ["old", "new"]


async def test_no_token_or_password_of_the_backup_can_confirm_its_own_revival(state):
    listener = Listener(state).with_accounts()
    await state.store.write(waiting.begin, time.time())
    refused = await listener.api("ada").get("/restore")
    assert (refused.status_code, "use the admin token" in refused.text) == (409, True)
    with pytest.raises(Refused, match="a restore waits"):
        await sign_in.with_password(state.store, "ada", "any", "127.0.0.1")
    newer = await state.store.write(personal_tokens.create, ROOT, TokenRequest(name="new", account="ada"))
    assert (await listener.api(token=newer.token).get("/restore")).json()["waiting"]
    await state.store.write(restores.change, paused=False)
    assert (await listener.api("ada").get("/restore")).is_success
