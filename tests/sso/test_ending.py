"""How access ends, and how it must not."""

import asyncio
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import update

from llmgw.server import backup
from llmgw.store import clock_shift, keys, refresh_tokens, routes
from llmgw.store.tables.sso import identities
from tests.sso.provider import SECRET
from tests.sso.site import DAY, HOUR, Site, is_signed_in

pytestmark = pytest.mark.real
NO_REFRESH_TOKEN = {"refresh_token": None}
on_both_stores = pytest.mark.parametrize(
    "store_url", ["sqlite", pytest.param("postgresql", marks=pytest.mark.long)], indirect=True
)


async def after(seconds, clock, *sites):
    clock.ahead += seconds + 1
    await asyncio.gather(*(site.checks.look() for site in sites))


@on_both_stores
async def test_someone_disabled_at_the_issuer_loses_all_in_the_stated_times_and_can_come_back(
    site, provider, clock
):
    browser, key = await site.sign_in("sub-hal"), await site.key_for("hal")
    script = site.api(token=(await site.post("/tokens", name="ci", account="hal"))["token"])
    await after(HOUR, clock, site)
    assert await is_signed_in(browser) and site.problems() == {}

    provider.disable("sub-hal")
    await after(HOUR - 300, clock, site)
    assert await is_signed_in(browser)
    link = (await site.post("/sign-in-links", account="hal"))["path"]
    await after(300, clock, site)
    assert not await is_signed_in(browser) and (await site.visitor().get(link)).status_code == 401
    assert "signs in to the dashboard with single sign-on" in (await script.get("/me")).json()["error"]
    assert (await site.api().post("/sign-in-links", json={"account": "hal"})).status_code == 403
    assert "hal" in site.problems()["accounts that must sign in"]
    await after(23 * HOUR, clock, site)
    assert site.key_works(key) and site.linux_users() == ["hal"]

    revision = site.read(routes.revisions).keys
    await after(HOUR, clock, site)
    assert [entry.suspended for entry in site.read(keys.changed_after, revision).values()] == [True]
    assert not site.key_works(key) and site.linux_users() == [] and site.problems() == {}
    assert [each["state"] for each in (await site.api().get("/keys")).json()] == ["suspended"]
    assert (await site.api().post("/keys", json={"name": "app", "account": "hal"})).status_code == 409
    assert not site.key_works((await site.post("/keys", name="later", account="hal"))["key"])

    provider.reset()
    await site.sign_in("sub-hal")
    assert site.key_works(key) and site.linux_users() == ["hal"] and (await script.get("/me")).is_success


async def test_a_check_takes_a_role_and_groups_away_and_heeds_allowed_groups(state, provider, clock):
    site = Site(state, provider, allowed_groups=["physics"])
    await site.add_group("physics")
    await site.sign_in("sub-hal")
    provider.change_person("sub-hal", groups=["physics"])
    await after(HOUR, clock, site)
    assert (site.account("hal").role, site.account("hal").sso.state) == ("user", "vouched")
    provider.change_person("sub-hal", groups=[])
    await after(HOUR, clock, site)
    assert (site.account("hal").groups, site.account("hal").sso.state) == ([], "refused")
    provider.change_person("sub-hal")
    await after(HOUR, clock, site)
    assert (site.account("hal").role, site.account("hal").sso.state) == ("admin", "vouched")


async def test_a_check_that_says_nothing_of_groups_keeps_them_but_renews_nothing(site, provider, clock):
    await site.add_group("physics")
    await site.sign_in("sub-hal")
    provider.change(answer={"id_token": None}, userinfo={"groups": None})
    await after(23 * DAY, clock, site)
    hal = site.account("hal")
    assert (hal.role, hal.groups, hal.sso.state) == ("user", ["physics"], "ending")


@pytest.mark.parametrize("answer", [NO_REFRESH_TOKEN, {"refresh_expires_in": 1800}])
async def test_with_no_live_refresh_token_access_lasts_max_age_after_a_sign_in(site, provider, clock, answer):
    provider.change(answer=answer)
    await site.sign_in("sub-ana")
    key = await site.key_for("ana")
    provider.change(forget=True)
    await after(22 * DAY, clock, site)
    ana = site.account("ana").sso
    assert (ana.state, ana.ends_at) == ("vouched", pytest.approx(ana.vouched_at + 30 * DAY, abs=1))
    assert "Sign in again before" in (await (await site.browser("ana")).get("/admin/keys")).text
    await after(DAY, clock, site)
    assert "ana" in site.problems()["accounts that must sign in"] and site.key_works(key)
    await after(7 * DAY, clock, site)
    assert not site.key_works(key)


@pytest.mark.parametrize(
    ("outage", "settings", "said"),
    [
        ("closed", {}, "cannot reach"),
        (None, {"client_secret": "mistyped"}, "`sso.client_secret`"),
        ({"path": "/token", "status": 401, "body": '{"error": "access_denied"}'}, {}, "`sso.client_secret`"),
    ],
)
async def test_an_issuer_that_cannot_be_asked_cuts_nobody_off(
    state, site, provider, clock, outage, settings, said
):
    await site.sign_in("sub-ana")
    key, broken = await site.key_for("ana"), Site(state, provider, **settings)
    provider.change(outage=outage)
    for _ in range(2):
        await after(40 * DAY, clock, broken)
    assert said in broken.problems()["single sign-on"]
    assert site.key_works(key) and site.account("ana").sso.state == "vouched"
    provider.change(outage=None)
    await after(HOUR, clock, site)
    assert provider.change()["refreshes"] == 1 and site.account("ana").sso.state == "vouched"


@pytest.mark.parametrize(
    "fault",
    [
        {"outage": {"path": "/token", "status": 429, "body": '{"error": "slow_down"}'}},
        {"outage": {"path": "/me", "status": 503}},
        {"forge": {"grant": "refresh_token", "key": "other"}},
        {"forge": {"grant": "refresh_token", "claims": {"sub": "sub-hal"}}},
    ],
)
async def test_a_check_that_fails_half_way_loses_no_rotated_token(site, provider, clock, fault):
    await site.sign_in("sub-ana")
    before = site.account("ana")
    provider.change(**fault)
    await after(HOUR, clock, site)
    assert site.account("ana") == before and "single sign-on" in site.problems()
    provider.change(outage=None, forge=None)
    await after(300, clock, site)
    assert site.account("ana").sso.vouched_at > before.sso.vouched_at and site.problems() == {}


async def crowd(site, provider, size):
    provider.change(people={f"sub-{n}": {"preferred_username": f"p{n}"} for n in range(size)})
    for n in range(size):
        await site.sign_in(f"sub-{n}")


async def test_an_issuer_that_has_lost_its_tokens_ends_no_key_before_max_age(site, provider, clock):
    await crowd(site, provider, 6)
    key = await site.key_for("p0")
    provider.change(forget=True)
    await after(HOUR, clock, site)
    await after(2 * DAY, clock, site)
    assert site.key_works(key) and "refused 6 accounts" in site.problems()["refused accounts"]
    await after(28 * DAY, clock, site)
    assert not site.key_works(key)


async def test_many_who_leave_the_allowed_groups_at_once_get_only_the_grace(state, provider, clock):
    await crowd(Site(state, provider), provider, 6)
    strict = Site(state, provider, allowed_groups=["physics"])
    key = await strict.key_for("p0")
    await after(HOUR, clock, strict)
    await after(DAY, clock, strict)
    assert not strict.key_works(key)


async def test_a_long_grace_adds_nothing_to_max_age(state, provider, clock):
    provider.change(answer=NO_REFRESH_TOKEN)
    site = Site(state, provider, max_age=DAY)
    await site.sign_in("sub-ana")
    key = await site.key_for("ana")
    await after(18 * HOUR, clock, site)
    assert site.key_works(key)
    await after(6 * HOUR + 60, clock, site)
    assert not site.key_works(key)


async def test_a_refusal_shows_that_the_client_secret_is_accepted_again(site, provider, clock):
    await site.sign_in("sub-ana")
    key = await site.key_for("ana")
    provider.change(outage={"path": "/token", "status": 401, "body": '{"error": "invalid_client"}'})
    await after(HOUR, clock, site)
    provider.change(outage=None, forget=True)
    await after(HOUR, clock, site)
    await after(DAY, clock, site)
    assert not site.key_works(key) and site.problems() == {}


async def test_a_linux_user_goes_with_the_last_known_group_unless_an_admin_has_linked_it(
    site, provider, clock
):
    await site.add_group("physics")
    await site.post("/accounts", login="zoe")
    await site.post("/identities/zoe", subject="sub-zoe")
    for subject in ("sub-ana", "sub-zoe"):
        await site.sign_in(subject)
    assert site.linux_users() == ["ana", "zoe"]
    provider.change_person("sub-ana", groups=["alumni"])
    await after(HOUR, clock, site)
    assert site.linux_users() == ["zoe"]


@on_both_stores
async def test_two_servers_never_use_one_refresh_token_twice(state, site, provider, clock):
    await crowd(site, provider, 3)
    other = Site(state, provider)
    for _ in range(2):
        await after(HOUR, clock, site, other)
    assert provider.change()["refreshes"] == 6
    assert {site.account(login).sso.state for login in site.logins()} == {"vouched"}


async def test_a_jump_of_the_clock_takes_no_time_from_anyone(site, provider, clock):
    provider.change(answer=NO_REFRESH_TOKEN)
    await site.sign_in("sub-ana")
    await site.cluster.store.write(clock_shift.keep_time_left, 365 * DAY)
    await after(365 * DAY, clock, site)
    assert site.account("ana").sso.state == "vouched"


async def test_another_issuer_gets_neither_the_accounts_nor_their_tokens(state, site, provider, clock):
    former = "https://old.example.org"
    await site.sign_in("sub-ana")
    await site.sign_in("sub-zoe")
    await state.store.write(lambda db: db.execute(update(identities).values(issuer=former)))
    await after(HOUR, clock, site)
    assert (
        provider.change()["refreshes"] == 0 and "ana, zoe" in site.problems()["accounts of a former issuer"]
    )
    await site.sign_in("sub-zoe")
    await Site(state, provider, former_issuers=[former]).sign_in("sub-ana")
    assert site.logins() == ["ana", "zoe", "zoe2"] and site.account("ana").sso.issuer == provider.url


async def test_accounts_run_out_once_the_setting_is_gone_but_never_without_notice(state, site, clock):
    await site.sign_in("sub-ana")
    key, without = await site.key_for("ana"), Site(state, None)
    await after(90 * DAY, clock, without)
    await after(HOUR, clock, without)
    assert site.key_works(key)
    await after(DAY, clock, without)
    assert not site.key_works(key)
    await site.api().delete("/identities/ana")
    assert site.key_works(key)


async def test_people_are_reminded_once_if_they_have_something_to_lose(state, provider, clock):
    got = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            got.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(500 if len(got) == 1 else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as hook:
        threading.Thread(target=hook.serve_forever, args=(0.01,), daemon=True).start()
        url = f"json://127.0.0.1:{hook.server_port}/?:to={{email}}"
        sites = [Site(state, provider, remind=url) for _ in range(2)]
        provider.change(answer=NO_REFRESH_TOKEN)
        provider.change_person("sub-ana", email="ana&:title=x@example.org")
        for subject in ("sub-ana", "sub-hal"):
            await sites[0].sign_in(subject)
        await sites[0].key_for("ana")
        await after(23 * DAY, clock, *sites)
        for sent, listed in ((1, True), (2, False), (2, False)):
            await asyncio.gather(*(site.checks.remind() for site in sites))
            assert (len(got), bool(sites[0].problems())) == (sent, listed)
            clock.ahead += HOUR + 1
        hook.shutdown()
    assert got[1]["to"] == "ana&:title=x@example.org" and "ana will be suspended at" in got[1]["message"]


async def test_no_view_database_file_or_backup_gives_a_refresh_token_away(site, provider, tmp_path):
    browser, config = await site.sign_in("sub-hal"), site.cluster.config
    (token,), sealed = provider.change()["tokens"], site.read(refresh_tokens.due, float("inf")).sealed
    views = [await site.api().get(path) for path in ("/accounts", "/events")] + [
        await browser.get("/admin/account")
    ]
    assert all(view.is_success for view in views)
    shown = "".join(view.text for view in views) + repr(config) + config.model_dump_json()
    assert [secret for secret in (token, sealed, SECRET) if secret in shown] == []
    assert token.encode() not in b"".join(file.read_bytes() for file in config.state_dir.glob("store/*"))
    backup.write(config, None, tmp_path / "backup")
    with zipfile.ZipFile(tmp_path / "backup") as archive:
        assert b"sub-hal" in archive.read(backup.STORE) and sealed.encode() not in archive.read(backup.STORE)
    assert backup.read_manifest(tmp_path / "backup").settings["sso"]["client_secret"] == SECRET
