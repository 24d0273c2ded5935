import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
from sqlalchemy import select

from llmgw.control.access import passwords, sign_in
from llmgw.security import passwords as hashing
from llmgw.store.tables.events import events
from llmgw.util.errors import Unavailable
from tests.support.admin import URL, Listener, csrf_in

PASSWORD, OTHER = "plum violin harbour", "quite another phrase"
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


@pytest.fixture
async def listener(state, cheap_hashes):
    made = Listener(state).with_accounts()
    await passwords.set_for(state.store, "admin", "otto", PASSWORD)
    return made


@pytest.fixture
def clock(monkeypatch):
    now, clock = time.time, SimpleNamespace(ahead=0)
    monkeypatch.setattr(time, "time", lambda: now() + clock.ahead)
    return clock


async def attempt(browser, login="otto", password=PASSWORD, **fields):
    csrf = csrf_in(await browser.get("/admin/sign-in"))
    return await browser.post(
        "/admin/sign-in", data={"login": login, "password": password, "csrf": csrf, **fields}
    )


async def signed_in(browser, **options):
    """/temporal only redirects or refuses, which costs less than a page."""
    answer = await browser.get("/temporal", **options)
    return answer.status_code != 401 and "sign-in" not in answer.headers.get("location", "")


def audit(listener):
    with listener.cluster.store.reading() as db:
        return [tuple(row) for row in db.execute(select(events.c.author, events.c.what))]


def stored_bytes(listener):
    return b"".join(file.read_bytes() for file in listener.cluster.config.state_dir.glob("store/*"))


async def test_a_password_signs_in_and_signing_out_ends_the_session_on_the_server(listener):
    browser = listener.visitor()
    answer = await attempt(browser, " Otto ", next="/admin/models?x=1")
    assert answer.headers["location"] == "/admin/models?x=1"
    assert {"HttpOnly", "SameSite=lax"} <= set(answer.headers["set-cookie"].split("; "))
    copy = listener.visitor(cookies=dict(browser.cookies))
    assert await signed_in(copy)
    page = await browser.get("/admin", follow_redirects=True)
    assert (await browser.post("/admin/sign-out", data={"csrf": csrf_in(page)})).status_code == 303
    assert not await signed_in(copy)
    assert audit(listener)[-2:] == [
        ("otto", "signed in with a password from 127.0.0.1"),
        ("otto", "signed out"),
    ]


async def test_signing_in_never_leads_to_another_site(listener):
    for wanted in (
        "//example.org",
        "https://example.org/admin",
        "/\\example.org",
        "/admin/\r\nX: y",
        "/adminx",
    ):
        assert (await attempt(listener.visitor(), next=wanted)).headers["location"] == "/admin"


async def test_the_sign_in_form_needs_its_own_token_and_origin(listener):
    right = {"login": "otto", "password": PASSWORD}
    browser = listener.visitor()
    csrf = csrf_in(await browser.get("/admin/sign-in"))
    for client, fields, origin in (
        (browser, right, URL),
        (listener.visitor(), right | {"csrf": csrf}, URL),
        (browser, right | {"csrf": csrf}, "http://127.0.0.1:8000"),
        (browser, right | {"csrf": csrf}, "null"),
    ):
        assert (
            await client.post("/admin/sign-in", data=fields, headers={"Origin": origin})
        ).status_code == 403
        assert not await signed_in(client)


async def test_a_refusal_does_not_tell_which_logins_exist(listener, monkeypatch):
    work, real = [], hashing._in_turn
    monkeypatch.setattr(hashing, "_in_turn", lambda job: work.append(job) or real(job))
    monkeypatch.setattr(passwords, "PER_LOGIN", 1)
    browser, seen = listener.visitor(), set()
    for login in ("otto", "vera", "zoe-typed-her-password", "admin"):
        answers = [await attempt(browser, login, OTHER) for _ in range(2)]
        seen.add(tuple((each.status_code, each.text.replace(f'value="{login}"', "")) for each in answers))
    assert [[status for status, _ in each] for each in seen] == [[401, 429]]
    assert len(work) == 4
    assert b"zoe-typed" not in stored_bytes(listener)


async def test_guesses_at_one_login_are_limited_across_addresses_and_servers_even_if_sent_at_once(
    listener, clock
):
    servers = [listener, Listener(listener.cluster)]
    guesses = (attempt(servers[n % 2].visitor(f"127.0.1.{n}"), password=OTHER) for n in range(14))
    assert sorted(each.status_code for each in await asyncio.gather(*guesses)) == [401] * 10 + [429] * 4
    refused = await attempt(listener.visitor())
    assert refused.status_code == 429
    assert 0 < int(refused.headers["retry-after"]) <= passwords.WINDOW
    assert await signed_in(await listener.browser("otto"))
    clock.ahead = passwords.WINDOW
    assert (await attempt(listener.visitor())).status_code == 303


async def test_guesses_from_one_address_are_limited_whatever_it_claims_or_gets_right(listener, monkeypatch):
    monkeypatch.setattr(passwords, "PER_ADDRESS", 3)
    statuses = []
    for n, password in enumerate([OTHER, OTHER, PASSWORD, OTHER, PASSWORD]):
        browser = listener.visitor(headers={"X-Forwarded-For": f"127.0.1.{n}"})
        statuses.append((await attempt(browser, password=password)).status_code)
    assert statuses == [401, 401, 303, 401, 429]
    assert (await attempt(listener.visitor("127.0.0.2"))).status_code == 303


async def test_a_link_works_once_for_a_short_time_under_its_makers_name_and_role(listener, clock):
    first, second = [(await listener.api("vera").post("/sign-in-links")).json()["path"] for _ in range(2)]
    browser = listener.visitor()
    assert (await browser.get(first)).headers["location"] == "/admin"
    assert "vera has viewer" in (await browser.get("/temporal/")).text
    assert (await listener.visitor().get(first)).status_code == 401
    assert (await listener.api("otto").post("/sign-in-links", json={"account": "ada"})).status_code == 403
    clock.ahead = sign_in.LINK_LIFE
    assert (await listener.visitor().get(second)).status_code == 401


async def test_a_session_ends_when_idle_and_in_any_case_when_old(listener, clock):
    busy, watching = await listener.browser("otto"), await listener.browser("otto")
    for hour in range(1, 12):
        clock.ahead = hour * 3600
        assert await signed_in(busy)
        assert await signed_in(watching, headers={"X-Llmgw-Live": "1"}) == (hour < 2)
    kept = "; ".join(f"{name}={value}" for name, value in busy.cookies.items())
    assert await signed_in(listener.visitor(headers={"Cookie": kept}))
    clock.ahead = sign_in.SESSION_LIFE
    assert not await signed_in(listener.visitor(headers={"Cookie": kept}))


@pytest.mark.parametrize(
    ("method", "path", "body", "ends"),
    [
        ("POST", "/passwords/otto", {"password": OTHER}, True),
        ("DELETE", "/passwords/otto", None, True),
        ("POST", "/accounts/otto", {"role": "admin"}, True),
        ("DELETE", "/sessions/otto", None, True),
        ("POST", "/accounts/otto", {"name": "Otto", "role": "operator"}, False),
    ],
)
async def test_sessions_and_links_end_when_the_account_changes(listener, method, path, body, ends):
    browser, bystander = await listener.browser("otto"), await listener.browser("vera")
    link = (await listener.api("otto").post("/sign-in-links")).json()["path"]
    (await listener.api().request(method, path, json=body)).raise_for_status()
    assert await signed_in(browser) != ends
    assert (await listener.visitor().get(link)).status_code == (401 if ends else 303)
    assert await signed_in(bystander)


async def test_a_login_that_is_added_back_has_none_of_the_old_ways_in(listener):
    browser = await listener.browser("otto")
    await listener.api().delete("/accounts/otto")
    assert not (await listener.api().post("/accounts", json={"login": "otto"})).json()["has_password"]
    assert not await signed_in(browser)
    assert (await listener.api("otto").get("/me")).status_code == 401
    assert (await attempt(listener.visitor())).status_code == 401


async def test_changing_ones_password_takes_the_current_one_and_keeps_only_this_session(listener):
    here, elsewhere = await listener.browser("otto"), await listener.browser("otto")
    answer = await listener.api("otto").post("/me/password", json={"current": "wrong", "password": OTHER})
    assert answer.status_code == 403
    store = listener.cluster.store
    caller = await sign_in.session_holder(store, *here.cookies.values(), active=True)
    await passwords.change_own(store, caller, PASSWORD, OTHER)
    assert (await signed_in(here), await signed_in(elsewhere)) == (True, False)
    assert [(await attempt(listener.visitor(), password=p)).status_code for p in (PASSWORD, OTHER)] == [
        401,
        303,
    ]


async def test_a_password_changed_while_it_is_checked_opens_no_session(listener, monkeypatch):
    real = hashing.matches

    async def slow(stored, password):
        await passwords.set_for(listener.cluster.store, "admin", "otto", OTHER)
        return await real(stored, password)

    monkeypatch.setattr(hashing, "matches", slow)
    assert (await attempt(listener.visitor())).status_code == 401


async def test_a_weak_password_is_refused_and_not_repeated_back(listener):
    for weak in ("short", "a" * 20, "otto12121212", "two\nlines of text", "long enough " * 30):
        answer = await listener.api().post("/passwords/otto", json={"password": weak})
        assert answer.status_code == 400
        assert weak not in answer.json()["error"]
    assert (await attempt(listener.visitor())).status_code == 303


async def test_a_personal_token_acts_under_its_name_and_current_role_until_it_expires(listener, clock):
    made = await listener.api("ada").post("/tokens", json={"name": "ci", "account": "otto", "expires": "1h"})
    token = made.json()["token"]
    script = listener.api(token=token)
    (await script.post("/me/ssh-keys", json={"ssh_keys": [KEY]})).raise_for_status()
    assert audit(listener)[-1] == ("otto", "changed account otto: ssh keys")
    listed = (await script.get("/tokens")).json()
    assert [(each["name"], each["created_by"], bool(each["used_at"])) for each in listed] == [
        ("ci", "ada", True),
        ("tests", "admin", False),
    ]
    assert token.encode() not in stored_bytes(listener)
    assert (await script.get("/nodes")).status_code == 200
    await listener.api().post("/accounts/otto", json={"role": "user"})
    assert (await script.get("/nodes")).status_code == 403
    clock.ahead = 3600
    assert "expired" in (await script.get("/me")).json()["error"]


async def test_a_token_needs_a_sensible_life_a_free_name_and_an_account(listener):
    for fields, words in (
        ({"expires": "0s"}, "at most 3650d"),
        ({"expires": "3651d"}, "at most 3650d"),
        ({"name": "tests"}, "has a token named"),
        ({"account": "oto"}, "did you mean otto"),
        ({"account": None}, "name one with --account"),
    ):
        answer = await listener.api().post("/tokens", json={"name": "new", "account": "otto"} | fields)
        assert words in answer.json()["error"]


async def test_nothing_that_a_personal_token_opens_outlives_it(listener):
    uma, browser = listener.api("uma"), listener.visitor()
    assert (await uma.post("/tokens", json={"name": "next"})).status_code == 403
    assert (await uma.post("/me/password", json={"password": OTHER})).status_code == 403
    await browser.get((await uma.post("/sign-in-links")).json()["path"])
    assert await signed_in(browser)
    assert (await uma.delete("/tokens/tests")).status_code == 200
    assert (await uma.get("/me")).status_code == 401
    assert not await signed_in(browser)


async def test_only_an_admin_reaches_anothers_tokens_or_their_own_role(listener):
    otto = listener.api("otto")
    for answer in (
        await otto.get("/tokens?account=ada"),
        await otto.delete("/tokens/tests?account=ada"),
        await otto.post("/tokens", json={"name": "x", "account": "ada"}),
    ):
        assert answer.status_code == 403
    assert (await otto.post("/me/ssh-keys", json={"ssh_keys": [], "role": "admin"})).status_code == 400
    assert len((await listener.api("ada").get("/tokens")).json()) == 4


async def test_a_hash_is_argon2id_and_does_not_depend_on_how_accents_are_composed():
    stored = await hashing.hashed("caf\u00e9 au lait noir")
    assert stored.startswith("$argon2id$v=19$m=32768,t=3,p=1$")
    assert await hashing.matches(stored, "cafe\u0301 au lait noir")
    assert not await hashing.matches("damaged", PASSWORD)


async def test_hashes_run_on_one_thread_and_a_flood_is_turned_away():
    go = threading.Event()

    def held():
        go.wait()
        return threading.get_ident()

    jobs = [asyncio.create_task(hashing._in_turn(held)) for _ in range(hashing.MAX_WAITING)]
    await asyncio.sleep(0)
    try:
        with pytest.raises(Unavailable, match="too many passwords"):
            await hashing._in_turn(lambda: None)
    finally:
        go.set()
    (thread,) = set(await asyncio.gather(*jobs))
    assert thread != threading.get_ident()


async def test_a_link_leads_to_setting_a_password_only_where_one_is_lacking_and_can_be_set(listener):
    async def landing(maker, **whose):
        link = (await listener.api(maker).post("/sign-in-links", json=whose)).json()["path"]
        return (await listener.visitor().get(link)).headers["location"]

    assert await landing("ada", account="uma") == "/admin/first-password"
    # One who has a password, one who has only shown a personal token, and the admin token.
    assert [await landing("ada", account="otto"), await landing("uma"), await landing("admin")] == [
        "/admin"
    ] * 3
