import asyncssh
import pytest
from sqlalchemy import select

from llmgw.control import events
from llmgw.control.access import sign_in
from llmgw.proto.events import EventQuery
from llmgw.store import accounts, claims, keys, labels, models, nodes, replicas, slurm
from llmgw.store.tables import claims as any_table
from tests.dashboard.reading import MARKUP, confirm, get, post

ENDPOINT = "models: [{name: outside, endpoints: ['http://127.0.0.1:9/v1'], api_key: hush-hush}]"
PASSWORD = " a long pass phrase "


def read(room, query, *arguments):
    with room.cluster.store.reading() as db:
        return query(db, *arguments)


def everything(db):
    return {table.name: db.execute(select(table)).all() for table in any_table.metadata.sorted_tables}


def owners(room, node):
    return [claim.owner for claim in read(room, claims.on_node, node)]


REHEARSED = [
    (
        "/hold",
        {"domain": "rack:r1", "drain": "on", "reason": MARKUP},
        "rack:r1 would be held, with 8 nodes",
        "held rack:r1",
    ),
    ("/release", {"domain": "rack:r2"}, "gpu014 would stay out of service, for health", "released rack:r2"),
    ("/drain", {"nodes": "gpu[001-002]", "deadline": "1h"}, "Whatever is left at", "draining gpu002"),
    ("/uncordon", {"nodes": "gpu007"}, "gpu007 would be ready", "uncordoned gpu007"),
    (
        "/label",
        {"nodes": "gpu001", "labels": "llmgw.io/rack=r2"},
        "comes under hold:rack:r2",
        "labelled gpu001",
    ),
    ("/scale", {"model": "coder", "replicas": "1"}, "stop coder", "scaled model coder"),
    ("/lend", {"nodes": "gpu025"}, "Would lend gpu025", "lending gpu025"),
    ("/reclaim", {"nodes": "gpu032"}, "Would reclaim gpu032", "reclaiming gpu032"),
    (
        "/schedule",
        {"name": "w", "nodes": "gpu025", "days": "sat", "opens": "1:00", "closes": "2:00", "zone": "UTC"},
        "w, of 1 node",
        "set the schedule w",
    ),
]


@pytest.mark.parametrize(
    ("path", "fields", "shown", "recorded"), REHEARSED, ids=[each[0] for each in REHEARSED]
)
async def test_a_dry_run_changes_nothing_and_its_confirmation_acts_under_the_callers_name(
    room, path, fields, shown, recorded
):
    browser = await room.browser("otto")
    before = read(room, everything)
    rehearsal = await post(browser, path, **fields)
    assert shown in rehearsal.text
    assert read(room, everything) == before
    done = await post(browser, path, **fields, confirm=rehearsal.by_id("confirm")["value"])
    assert done.status == 200 and "data-done" in done.html
    last = read(room, events.listing, EventQuery(limit=1))[0]
    assert last.author == "otto" and recorded in last.what


async def test_only_the_values_that_were_rehearsed_can_be_confirmed(room):
    browser = await room.browser("otto")
    digest = (await post(browser, "/drain", nodes="gpu001")).by_id("confirm")["value"]
    assert "Dry run" in (await post(browser, "/drain", nodes="gpu002", confirm=digest)).text
    assert owners(room, "gpu001") == owners(room, "gpu002") == []


@pytest.mark.parametrize(
    ("path", "fields", "error"),
    [
        ("/drain", {"nodes": "gpu001", "grace": "10"}, "grace: '10' needs a unit"),
        ("/cordon", {"nodes": "gpu001 gpu0002"}, "there is no node 'gpu0002'"),
        ("/hold", {"domain": "rack:r1", "grace": "1m"}, "add “Also move its replicas and jobs away”"),
        ("/label", {"nodes": "gpu001", "labels": "team='nlp"}, "a quote is not closed"),
        ("/label", {"nodes": "gpu001", "labels": "team"}, "'team' is neither"),
        ("/deploy", {"name": "coder", "source": "hf:a/b"}, "use Edit"),
        ("/apply", {"yaml": "models:\n- name: a\n  replicaz: 1"}, "line 3: unknown key `replicaz`"),
        ("/apply", {"yaml": ENDPOINT}, "needs the role admin"),
    ],
)
async def test_a_mistake_is_named_changes_nothing_and_keeps_what_was_typed(room, path, fields, error):
    browser = await room.browser("otto")
    before, page = read(room, everything), await post(browser, path, **fields)
    assert page.status >= 400 and error in page.text and not page.by_id("confirm")
    assert fields.items() <= page.fields.items()
    assert read(room, everything) == before


async def test_a_lend_that_is_refused_says_why_and_offers_nothing_to_confirm(room):
    browser = await room.browser("otto")
    await confirm(browser, "/hold", domain="rack:r4")
    page = await post(browser, "/lend", nodes="gpu025")
    assert "gpu025 is not lent" in page.text and not page.by_id("confirm")


async def test_nodes_are_labelled_reclaimed_and_removed(room):
    browser = await room.browser("ada")
    await confirm(browser, "/label", nodes="gpu001", labels="team='speech lab' llmgw.io/pdu-")
    in_force = read(room, labels.in_force)["gpu001"]
    assert in_force["team"] == "speech lab" and "llmgw.io/pdu" not in in_force
    await confirm(browser, "/reclaim", nodes="gpu032")
    assert read(room, slurm.member, "gpu032").phase != "lent"
    with room.cluster.store.writing() as db:
        for replica in replicas.on_node(db, "gpu004"):
            replicas.set_answers(db, replica.id, False)
    await post(browser, "/remove-node", node="gpu004")
    assert read(room, nodes.get, "gpu004") is None


async def test_a_schedule_that_is_edited_keeps_what_was_not_touched(room):
    browser, before = await room.browser("otto"), read(room, slurm.schedules)["nights"]
    await confirm(browser, "/schedule", **(await get(browser, "/schedule", was="nights")).fields)
    after = read(room, slurm.schedules)["nights"]
    assert after.set_at > before.set_at and after.model_copy(update={"set_at": before.set_at}) == before
    await post(browser, "/delete-schedule", name="nights")
    assert read(room, slurm.schedules) == {}


async def test_a_model_is_edited_without_its_endpoints_key_being_shown_or_lost(room):
    await confirm(await room.browser("ada"), "/apply", yaml=ENDPOINT)
    operator = await room.browser("otto")
    form = await get(operator, "/apply", model="outside")
    assert "hush" not in form.html
    await confirm(operator, "/apply", yaml=form.fields["yaml"] + "  priority: 3\n")
    spec = read(room, models.require, "outside").spec
    assert (spec.api_key, spec.priority) == ("hush-hush", 3)
    await post(operator, "/delete-model", model="outside")
    assert read(room, models.get, "outside").deleted


async def test_a_model_is_edited_without_its_variables_being_shown_or_lost(room):
    admin = await room.browser("ada")
    await confirm(
        admin, "/apply", yaml="models: [{name: own, source: 'shared:/m.gguf', env: {TOKEN: hush-hush}}]"
    )
    form = await get(await room.browser("otto"), "/apply", model="own")
    changed = form.fields["yaml"].replace("  env:\n", "  env:\n    OTHER: more\n")
    preview = await post(admin, "/apply", yaml=changed)
    assert "env changes" in preview.text
    assert "hush" not in form.html + preview.html + (await get(admin, "/model", name="own")).html
    await confirm(admin, "/apply", yaml=changed)
    assert read(room, models.require, "own").spec.env == {"TOKEN": "hush-hush", "OTHER": "more"}


async def test_a_model_is_deployed_from_four_fields(room):
    done = await confirm(
        await room.browser("ada"), "/deploy", name="..", source="shared:/m.gguf", replicas="2"
    )
    assert "/admin/model?name=.." in done.links(dialogs=False)
    assert read(room, models.require, "..").wanted == 2


async def test_a_user_makes_and_revokes_only_their_own_keys_and_tokens(room):
    browser = await room.browser("uma")
    assert (await post(browser, "/create-key", name="fast", rpm="61")).status == 403
    secret = (await post(browser, "/create-key", name="mine", models="coder")).by_id("secret")["value"]
    made = read(room, keys.every, "uma")[-1]
    assert secret.startswith(made.prefix) and (made.rpm, made.models) == (60, ["coder"])
    assert secret not in (await get(browser, "/keys")).html
    assert (await post(browser, "/revoke-key", name="assistant", account="otto")).status == 403
    await post(browser, "/revoke-key", name="mine", account="uma")
    assert read(room, keys.every, "uma")[-1].state == "revoked"

    assert (await post(browser, "/create-token", name="t", account="ada")).status == 403
    token = (await post(browser, "/create-token", name="t", account="uma")).by_id("secret")["value"]
    assert (await sign_in.token_holder(room.cluster.store, token)).login == "uma"
    await post(browser, "/revoke-token", name="t", account="uma")
    assert await sign_in.token_holder(room.cluster.store, token) is None


async def test_an_invited_person_sets_a_password_and_an_ssh_key_and_is_later_removed(room):
    admin, newcomer = await room.browser("ada"), room.visitor()
    await post(admin, "/add-account", login="nina", name=MARKUP, role="user")
    await newcomer.get((await post(admin, "/invite", login="nina")).by_id("secret")["value"])
    csrf = (await get(newcomer, "/account")).fields["csrf"]
    differing = await post(newcomer, "/password", password=PASSWORD, again="other", csrf=csrf)
    assert "differ" in differing.text and PASSWORD not in differing.html
    await post(newcomer, "/password", password=PASSWORD, again=PASSWORD, csrf=csrf)
    assert await sign_in.with_password(room.cluster.store, "nina", PASSWORD, "127.0.0.1")

    key = asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()
    assert (await post(newcomer, "/ssh-keys", login="ada", ssh_keys=key, csrf=csrf)).status == 403
    await post(newcomer, "/ssh-keys", login="nina", ssh_keys=key, role="admin", csrf=csrf)
    assert key[-16:] in (await get(newcomer, "/account")).text
    assert read(room, accounts.get, "nina").role == "user"
    await post(admin, "/edit-account", login="nina", name=MARKUP, role="viewer")
    assert read(room, events.listing, EventQuery(limit=1))[0].what == "changed account nina: role to viewer"
    await confirm(admin, "/allow-keys", account="nina", keys="2", expires="30d")
    assert read(room, keys.allowance_of, "nina").keys == 2
    await post(admin, "/remove-account", login="nina")
    assert (await get(newcomer, "/account")).status == 303
