"""A form acts on what it showed, or not at all."""

import csv

import pytest

from llmgw.api.dashboard.forms import Form
from llmgw.control.access import accounts as account_commands
from llmgw.control.access import keys as key_commands
from llmgw.control.maintenance import facility
from llmgw.control.models import changes
from llmgw.proto.accounts import AccountChange, NewAccount
from llmgw.proto.keys import Allowance, KeyRequest
from llmgw.proto.maintenance import HoldRequest
from llmgw.store import accounts, holds, keys, models, slurm
from tests.dashboard.reading import confirm, get, post

STALE = "changed since you opened the form"
PASSWORD = "four quiet racks hum"
WINDOW = {"nodes": "gpu025", "days": "sat", "opens": "1:00", "closes": "2:00", "zone": "UTC"}


async def test_an_old_edit_form_gives_no_role_back(room):
    browser, store = await room.browser("ada"), room.cluster.store
    old = (await get(browser, "/edit-account", login="otto")).fields | {"role": "operator", "name": "Otto"}
    await store.write(account_commands.change, "admin", "otto", AccountChange(role="user"))
    assert STALE in (await post(browser, "/edit-account", **old)).text
    assert (await store.read(accounts.get, "otto")).role == "user"
    new = (await get(browser, "/edit-account", login="otto")).fields | {"role": "user", "name": "Otto"}
    assert "otto: changed" in (await post(browser, "/edit-account", **new)).text


async def test_an_old_revoke_dialog_reaches_no_other_key_of_that_name(room):
    browser, store = await room.browser("ada"), room.cluster.store

    async def create(account=None):
        await store.write(key_commands.create, "admin", KeyRequest(name="twin", account=account), admin=True)

    await create()
    await create("otto")
    old = (await get(browser, "/revoke-key", name="twin")).fields
    assert "The key twin is revoked" in (await post(browser, "/revoke-key", **old)).text
    assert "revoked meanwhile" in (await post(browser, "/revoke-key", **old)).text
    await create()
    assert STALE in (await post(browser, "/revoke-key", **old)).text
    twins = [key for key in await store.read(keys.every) if key.name == "twin"]
    active = [key.account for key in twins if key.revoked_at is None]
    assert set(active) == {None, "otto"}


async def test_an_old_dialog_releases_no_later_hold_and_edits_no_later_model(room):
    browser, store = await room.browser("otto"), room.cluster.store
    release = (await get(browser, "/release", domain="rack:r2")).fields
    edit = (await get(browser, "/apply", model="coder")).fields
    await store.write(facility.release, "ann", "rack:r2")
    await store.write(
        facility.hold, room.cluster.config, "ann", HoldRequest(domain="rack:r2", reason="live wires")
    )
    await store.write(changes.scale, "ann", "coder", 1)
    assert STALE in (await post(browser, "/release", **release)).text
    assert STALE in (await post(browser, "/apply", **edit)).text
    assert await store.read(holds.get, "rack:r2")


async def test_a_hold_that_drains_now_and_a_model_scaled_meanwhile_make_their_forms_stale(room):
    browser, store, config = await room.browser("otto"), room.cluster.store, room.cluster.config
    await store.write(facility.hold, config, "ann", HoldRequest(domain="rack:r3"))
    release = (await get(browser, "/release", domain="rack:r3")).fields
    scale = (await get(browser, "/scale", model="coder", replicas="3")).fields
    await store.write(facility.hold, config, "ann", HoldRequest(domain="rack:r3", drain=True))
    await store.write(changes.scale, "ann", "coder", 1)
    assert STALE in (await post(browser, "/release", **release)).text
    assert STALE in (await post(browser, "/scale", **scale)).text


def _scale_coder(db, config):
    changes.scale(db, "ann", "coder", 1)


def _edit_outside(db, config):
    model = models.require(db, "outside")
    models.save(db, model.spec.model_copy(update={"priority": 3}), model.version, "ann")


def _demote_otto(db, config):
    account_commands.change(db, "ann", "otto", AccountChange(role="user"))


def _add_otto_again(db, config):
    account_commands.remove(db, "ann", "otto")
    account_commands.add(db, "ann", NewAccount(login="otto", same_person=True))


def _hold_again(db, config):
    facility.release(db, "ann", "rack:r2")
    facility.hold(db, config, "ann", HoldRequest(domain="rack:r2", reason="live wires"))


def _lower_the_allowance(db, config):
    key_commands.allow(db, "ann", Allowance(account="otto", rpm=5))


@pytest.mark.parametrize(
    ("path", "query", "typed", "rival"),
    [
        ("/apply", {"model": "outside"}, {}, _edit_outside),
        ("/scale", {"model": "coder"}, {"replicas": "3"}, _scale_coder),
        ("/delete-model", {"model": "coder"}, {}, _scale_coder),
        ("/edit-account", {"login": "otto"}, {"role": "operator", "name": "Otto"}, _demote_otto),
        ("/set-password", {"login": "otto"}, {"password": PASSWORD, "again": PASSWORD}, _add_otto_again),
        ("/release", {"domain": "rack:r2"}, {}, _hold_again),
        ("/allow-keys", {"was": "otto"}, {}, _lower_the_allowance),
    ],
)
async def test_a_change_between_a_forms_check_and_its_write_is_not_overwritten(
    room, monkeypatch, path, query, typed, rival
):
    browser, store = await room.browser("ada"), room.cluster.store
    await store.write(key_commands.allow, "admin", Allowance(account="otto", rpm=100))
    await confirm(browser, "/apply", yaml="models: [{name: outside, endpoints: ['http://127.0.0.1:9/v1']}]")
    fields = (await get(browser, path, **query)).fields | typed
    if path in ("/apply", "/scale", "/release", "/allow-keys"):
        fields["confirm"] = (await post(browser, path, **fields)).by_id("confirm")["value"]
    read = store.read

    async def read_then_change(query, *args, **kwargs):
        found = await read(query, *args, **kwargs)
        if getattr(query, "__func__", None) is Form.refuse_if_stale:
            await store.write(rival, room.cluster.config)
        return found

    monkeypatch.setattr(store, "read", read_then_change)
    assert STALE in (await post(browser, path, **fields)).text


async def test_a_scale_that_changed_nothing_leaves_a_form_fresh(room):
    browser, store = await room.browser("otto"), room.cluster.store
    await store.write(changes.scale, "ann", "coder", 2)
    scale = (await get(browser, "/scale", model="coder", replicas="1")).fields
    await store.write(changes.scale, "ann", "coder", 2)
    assert "coder: scaled to 1 replica" in (await confirm(browser, "/scale", **scale)).text


async def test_an_old_edit_of_an_allowance_raises_no_limit_again(room):
    browser, store = await room.browser("ada"), room.cluster.store
    await store.write(key_commands.allow, "admin", Allowance(account="otto", rpm=100, expires=86400))
    old = (await get(browser, "/allow-keys", was="otto")).fields
    lower = Allowance(account="otto", rpm=5, expires=86400, models=["coder"], keys=0)
    await store.write(key_commands.allow, "admin", lower)
    assert STALE in (await post(browser, "/allow-keys", **old)).text
    await confirm(browser, "/allow-keys", **(await get(browser, "/allow-keys", was="otto")).fields)
    assert await store.read(keys.allowance_of, "otto") == lower


async def test_an_allowance_cuts_no_key_that_its_dry_run_did_not_list(room):
    browser, store = await room.browser("ada"), room.cluster.store
    await store.write(key_commands.allow, "admin", Allowance(account="otto"))
    seen = (await post(browser, "/allow-keys", account="otto", rpm="5")).by_id("confirm")["value"]
    await store.write(key_commands.create, "otto", KeyRequest(name="own"), admin=False)
    again = await post(browser, "/allow-keys", account="otto", rpm="5", confirm=seen)
    assert "Nothing was done" in again.text and "The key own of otto gets rpm 5." in again.text


async def test_adding_a_window_overwrites_none_and_renaming_leaves_one(room):
    browser, store = await room.browser("otto"), room.cluster.store
    before = set(await store.read(slurm.schedules))
    await confirm(browser, "/schedule", name="w", **WINDOW)
    assert "there is a window named w already" in (await post(browser, "/schedule", name="w", **WINDOW)).text
    edit = (await get(browser, "/schedule", was="w")).fields
    await confirm(browser, "/schedule", **edit | {"name": "weekend"})
    assert set(await store.read(slurm.schedules)) - before == {"weekend"}
    assert STALE in (await post(browser, "/schedule", **edit)).text


async def test_an_allowance_shows_its_cuts_first_and_a_misspelt_model_cuts_nothing(room):
    browser, store = await room.browser("ada"), room.cluster.store
    await store.write(key_commands.allow, "admin", Allowance(account="otto"))
    await store.write(key_commands.create, "otto", KeyRequest(name="own", models=["coder"]), admin=False)
    typo = await post(browser, "/allow-keys", account="otto", models="codre")
    assert "did you mean" in typo.text and "own of otto" in typo.text and not typo.by_id("confirm")
    lower = await post(browser, "/allow-keys", account="otto", rpm="5")
    assert "The key own of otto gets rpm 5." in lower.text
    (key,) = await store.read(keys.named, "own", "otto")
    assert (key.models, key.rpm) == (["coder"], None)


async def test_the_csv_file_has_the_rows_of_the_filtered_page(room):
    browser = await room.browser("ada")

    async def models(**filter):
        (link,) = (to for to in (await get(browser, "/usage", **filter)).links(dialogs=False) if ".csv" in to)
        text = (await browser.get(link)).content.decode("utf-8-sig")
        return {row["model"] for row in csv.DictReader(text.splitlines())}

    assert await models(model="coder") == {"coder"} < await models()


async def test_a_refusal_names_the_forms_field_and_says_only_what_was_done(room):
    browser = await room.browser("ada")
    await room.cluster.store.write(key_commands.allow, "admin", Allowance(account="otto", rpm=5))
    refused = await post(await room.browser("otto"), "/create-key", name="fast", rpm="6")
    assert "“Requests a minute” can be at most 5" in refused.text
    assert "No operator had cordoned gpu001." in (await post(browser, "/uncordon", nodes="gpu001")).text
    assert "Slurm does not have gpu025." in (await post(browser, "/reclaim", nodes="gpu025")).text
