"""Forms whose subject changes while they are open, and what the pages make of upgrades and restores."""

from types import SimpleNamespace

import pytest
from temporalio.api.workflow.v1 import PendingActivityInfo

from llmgw.control.access import sign_in
from llmgw.control.maintenance import facility
from llmgw.control.models import changes as model_commands
from llmgw.control.nodes import labels
from llmgw.control.restore import waiting
from llmgw.control.upgrades import requests
from llmgw.proto import fleet
from llmgw.proto.files import Transfer
from llmgw.proto.maintenance import HoldRequest, LabelRequest
from llmgw.proto.models import Profile
from llmgw.proto.reports import NodeReport, ShardReport
from llmgw.proto.upgrades import UpgradeRequest
from llmgw.store import holds, models, replicas, restores, slurm, upgrades
from tests.dashboard.reading import MARKUP, confirm, get, post
from tests.dashboard.test_actions import PASSWORD, owners, read
from tests.dashboard.test_pages import check_is_safe
from tests.support import stored
from tests.support.stored import at_once


async def changes_under(room, path, fields, change, *arguments):
    """Confirms a dry run that `change` has outdated, and gives the new dry run."""
    browser = await room.browser("ada")
    shown = (await post(browser, path, **fields)).by_id("confirm")["value"]
    await room.cluster.store.write(change, *arguments)
    again = await post(browser, path, **fields, confirm=shown)
    assert "Nothing was done" in again.text and "data-done" not in again.html
    return again


async def test_a_hold_does_not_take_a_node_that_its_dry_run_did_not_show(room):
    moved = LabelRequest(set={"llmgw.io/rack": "r1"})
    again = await changes_under(
        room, "/hold", {"domain": "rack:r1"}, at_once, labels.prepare, "ada", ["gpu020"], moved
    )
    assert "held, with 9 nodes" in again.text and read(room, holds.get, "rack:r1") is None


async def test_a_label_does_not_enter_a_hold_that_its_dry_run_did_not_show(room):
    fields, held = {"nodes": "gpu001", "labels": "llmgw.io/rack=r3"}, HoldRequest(domain="rack:r3")
    again = await changes_under(room, "/label", fields, facility.hold, room.cluster.config, "ada", held)
    assert "comes under hold:rack:r3" in again.text and owners(room, "gpu001") == []


async def test_a_lend_does_not_take_a_node_that_its_dry_run_refused(room):
    await confirm(await room.browser("ada"), "/label", nodes="gpu026", labels="llmgw.io/rack=r2")
    again = await changes_under(room, "/lend", {"nodes": "gpu025 gpu026"}, facility.release, "ada", "rack:r2")
    assert "Would lend gpu025, gpu026" in again.text and read(room, slurm.member, "gpu026").phase == "llmgw"


async def test_an_edit_shows_what_it_would_undo_of_a_change_made_meanwhile(room):
    fields = {"yaml": "models: [{name: m, source: 'shared:/m.gguf', priority: 1}]"}
    await confirm(await room.browser("ada"), "/apply", **fields)
    fields["yaml"] = fields["yaml"].replace("1", "2")
    again = await changes_under(room, "/apply", fields, model_commands.scale, "otto", "m", 4)
    assert "replicas changes from 4 to the default" in again.text
    assert "priority changes from 1 to 2" in again.text
    assert read(room, models.require, "m").wanted == 4


async def test_a_dry_run_lists_what_costs_a_replica_before_the_harmless_moves(room):
    rows = (await post(await room.browser("otto"), "/drain", nodes="gpu001")).text.partition("To Why")[2]
    assert rows.index("unplaced deepseek-v3") < rows.index("move ")


async def test_a_rollback_that_is_sent_twice_does_not_go_forward_again(room):
    with room.cluster.store.writing() as db:
        for version, context in ((1, 512), (2, 1024)):
            stored.add_model(db, context=context)
            models.note_served(db, "m", version)
    browser = await room.browser("otto")
    assert "/admin/rollback?model=m" in (await get(browser, "/model", name="m")).links(dialogs=True)
    rehearsal = await post(browser, "/rollback", model="m")
    assert "back from version 2 to 1" in rehearsal.text
    for answer in ("m: rolled back", "Nothing was done"):
        page = await post(browser, "/rollback", model="m", confirm=rehearsal.by_id("confirm")["value"])
        assert answer in page.text and read(room, models.require, "m").spec.context == 512


async def test_a_replica_that_belongs_to_no_model_has_its_own_log_page(room):
    with room.cluster.store.writing() as db:
        for id, model in (("stray-1", "unknown"), ("stray-2", "coder")):
            start = fleet.Start(model, replicas.STRAY, Profile(), (fleet.Shard("gpu020", ()),))
            replicas.stop(db, replicas.reserve(db, start, id), "the cluster has no record of it")
    browser = await room.browser("otto")
    for id in ("stray-1", "stray-2"):
        assert f"Log of {id}" in (await get(browser, "/logs", target=id)).text


async def test_a_key_that_ends_in_the_far_future_breaks_no_page(room):
    browser = await room.browser("uma")
    for days in (10**3, 10**5, 10**7, 10**12):
        for path in ("/create-key", "/create-token"):
            assert (await post(browser, path, name=f"d{days}", expires=f"{days}d")).status in (200, 400)
    assert "d1000 " in (await get(browser, "/keys")).text
    assert "d1000 " in (await get(browser, "/account")).text


async def test_an_admin_sets_a_password_and_ends_sessions(room):
    admin, first = await room.browser("ada"), await room.browser("vera")
    done = await post(admin, "/set-password", login="vera", password=PASSWORD, again=PASSWORD)
    assert "Set the password of vera" in done.text and PASSWORD.strip() not in done.html
    assert (await get(first, "/account")).status == 303
    assert await sign_in.with_password(room.cluster.store, "vera", PASSWORD, "127.0.0.1")
    second = await room.browser("vera")
    assert "2 sessions of vera are ended" in (await post(admin, "/end-sessions", login="vera")).text
    assert [(await get(each, "/account")).status for each in (second, admin)] == [303, 200]


@pytest.mark.parametrize(("total", "words"), [(2**32, "1 GiB of 4 GiB"), (None, "1 GiB")])
async def test_a_transfer_is_drawn_wherever_its_operation_shows(room, monkeypatch, total, words):
    # So that the drains, which are newer and copy nothing, could take every place.
    monkeypatch.setattr("llmgw.api.dashboard.history.DETAILED", 2)
    pending = PendingActivityInfo()
    beat = Transfer(what=MARKUP, done=2**30, total=total)
    pending.heartbeat_details.payloads.add(data=beat.model_dump_json().encode())

    async def describe(**_):
        return SimpleNamespace(raw_description=SimpleNamespace(pending_activities=[pending]))

    handle = SimpleNamespace(describe=describe)
    room.app.state.backend.temporal = SimpleNamespace(get_workflow_handle=lambda _: handle)
    browser = await room.browser("vera")
    (link,) = (to for to in (await get(browser, "/nodes/gpu002")).links(dialogs=False) if "operation?" in to)
    for path in ("/nodes/gpu002", "/operations", link.removeprefix("/admin")):
        page = await get(browser, path)
        assert f"{MARKUP}: {words}" in page.text and ('width="25.0%"' in page.html) == bool(total)
        check_is_safe(page)


async def test_an_upgrade_is_shown_node_by_node_without_its_sources_password(room):
    with room.cluster.store.writing() as db:
        at_once(
            db, requests.prepare_start, "ada", UpgradeRequest(all=True, releases="http://u:hush@127.0.0.1:1")
        )
        roll = upgrades.under_way(db)
        roll.stops[1] = roll.stops[1].model_copy(update={"state": "failed", "detail": MARKUP})
        upgrades.save(db, roll)
    page = await get(await room.browser("vera"), "/operation", id="upgrade")
    assert f"gpu002 r1 failed 0.1.0 {MARKUP} gpu003 r1 waiting" in page.text and "hush" not in page.html
    check_is_safe(page)


async def test_a_restore_shows_what_differs_and_an_admin_confirms_only_what_they_saw(room):
    def hear(db, node):
        shards = {f"new-{node}": ShardReport(model="late", engine="llamacpp", status=stored.READY)}
        restores.hold_report(db, node, NodeReport(shards=shards), "", confirmed=False)

    with room.cluster.store.writing() as db:
        waiting.begin(db, 1000.0)
        hear(db, "gpu020")
    operator, admin = await room.browser("otto"), await room.browser("ada")
    for path in ("", "/restore"):
        assert "/admin/confirm-restore" in (await get(admin, path)).links(dialogs=True)
        assert "/admin/confirm-restore" not in (await get(operator, path)).html
    assert "new-gpu020 of late is newer than the backup" in (await get(operator, "/restore")).text
    assert "llmgw_restore_waiting 1.0" in (await admin.get("/metrics")).text
    assert "new-gpu021" in (await changes_under(room, "/confirm-restore", {}, hear, "gpu021")).text
    assert not any(each.confirmed for each in read(room, restores.held_reports))
    assert "The restore is confirmed" in (await confirm(admin, "/confirm-restore")).text
    assert {each.node for each in read(room, restores.held_reports) if each.confirmed} == {"gpu020", "gpu021"}
