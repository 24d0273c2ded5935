"""Who gets in through the issuer, and as whom."""

import asyncio
import time

import httpx
import pytest

from llmgw.clients import oidc
from llmgw.clients.oidc import Issuer
from llmgw.config.sso import SsoSettings
from llmgw.control.access import theft
from llmgw.control.sso import service
from llmgw.security import keys
from llmgw.security.listeners import as_names
from llmgw.store import restores
from llmgw.util.errors import Unavailable
from tests.sso.provider import PEOPLE, Provider
from tests.sso.site import PROXIED, Site, error_in, is_signed_in
from tests.support.admin import csrf_in

pytestmark = pytest.mark.real


async def test_a_first_sign_in_makes_a_user_who_stays_the_same_under_another_name(site, provider):
    browser, answer = await site.attempt("sub-ana", next="/admin/keys?q=a")
    assert answer.headers["location"] == "/admin/keys?q=a"
    ana = site.account("ana")
    assert (ana.role, ana.name, ana.email, ana.sso.subject) == ("user", "Ana N", "ana@example.org", "sub-ana")
    assert (await browser.get("/admin/accounts")).status_code == 403
    provider.change_person("sub-ana", preferred_username="anna", email="anna@example.org")
    await site.sign_in("sub-ana")
    assert site.logins() == ["ana"] and site.account("ana").email == "anna@example.org"


async def test_a_login_or_an_email_gives_nobody_an_existing_account(site, provider):
    await site.post("/accounts", login="ana", role="admin", email="ana@example.org")
    await site.post("/accounts", login="ana2")
    await site.api().delete("/accounts/ana2")
    provider.change(people={"one": PEOPLE["sub-ana"], "two": PEOPLE["sub-ana"]})
    await site.sign_in("one")
    await site.sign_in("two")
    assert site.logins() == ["ana", "ana3", "ana4"]
    assert site.account("ana").sso is None and site.account("ana3").role == "user"


async def test_roles_and_groups_follow_the_claims_down_as_well_as_up(site, provider):
    await site.add_group("physics")
    provider.change_person("sub-hal", groups=["hpc-admins", "physics", *(f"Course {n}" for n in range(500))])
    earlier = await site.sign_in("sub-hal")
    assert (site.account("hal").role, site.account("hal").groups) == ("admin", ["physics"])
    provider.change_person("sub-hal", groups=None)
    await site.sign_in("sub-hal")
    assert (site.account("hal").role, site.account("hal").groups) == ("user", [])
    assert not await is_signed_in(earlier)
    answer = await site.post("/dry-run/accounts/hal", role="viewer")
    assert answer["warnings"] == ["The issuer sets the role of hal again at the next sign-in or check."]


async def test_with_no_groups_claim_admins_set_the_role(state, provider):
    site = Site(state, provider, groups_claim=None, roles={})
    await site.sign_in("sub-hal")
    await site.post("/accounts/hal", role="viewer")
    await site.sign_in("sub-hal")
    assert site.account("hal").role == "viewer"


async def test_groups_may_be_nested_in_the_id_token(state, provider):
    site = Site(state, provider, groups_claim="realm_access.roles")
    provider.change(forge={"claims": {"realm_access": {"roles": ["hpc-admins"]}}})
    await site.sign_in("sub-zoe")
    assert site.account("zoe").role == "admin"


async def test_too_many_groups_for_a_token_are_not_taken_for_none(site, provider):
    provider.change(forge={"claims": {"_claim_names": {"groups": "src1"}}})
    assert "more groups than the issuer puts into a token" in await site.refusal("sub-zoe")
    assert site.logins() == []


async def test_a_stranger_gets_no_linux_user_and_with_allowed_groups_no_account(state, site, provider):
    for subject in PEOPLE:
        await site.sign_in(subject)
    assert site.linux_users() == ["hal"]
    provider.change(people=PEOPLE | {"new": {"preferred_username": "new", "groups": "chemistry"}})
    strict = Site(state, provider, allowed_groups=["physics"])
    for subject in ("new", "sub-zoe"):
        assert "none of the groups that may use this cluster" in await strict.refusal(subject)
    await strict.sign_in("sub-ana")
    assert site.logins() == ["ana", "hal", "zoe"] and site.linux_users() == ["ana", "hal"]
    assert site.account("zoe").sso.state == "refused"


async def test_a_removed_account_comes_back_only_by_an_admins_word(site):
    await site.sign_in("sub-ana")
    await site.api().delete("/accounts/ana")
    assert "was removed" in await site.refusal("sub-ana")
    await site.post("/accounts", login="ana", same_person=True)
    await site.sign_in("sub-ana")
    await site.api().delete("/accounts/ana")
    await site.post("/accounts", login="ana", role="admin")
    assert "was removed" in await site.refusal("sub-ana")
    assert site.logins() == ["ana"] and site.account("ana").sso is None


async def test_nobody_signs_in_while_a_restore_may_have_revived_their_account(site):
    await site.cluster.store.write(restores.begin, 0.0, ["n1"])
    assert "a restore waits to be confirmed" in await site.refusal("sub-hal")


async def test_an_admin_links_an_existing_account_which_then_has_no_password(site, cheap_hashes):
    password = {"password": "plum violin harbour"}
    await site.post("/accounts", login="ana")
    await site.post("/passwords/ana", **password)
    await site.sign_in("sub-ana")
    taken = await site.api().post("/identities/ana", json={"subject": "sub-ana"})
    assert "`llmgw ctl accounts remove ana2` first" in taken.json()["error"]
    await site.api().delete("/accounts/ana2")
    assert not (await site.post("/identities/ana", subject=" sub-ana "))["has_password"]
    browser = await site.sign_in("sub-ana")
    assert site.logins() == ["ana"] and site.account("ana").name == "Ana N"
    assert "signs in through the issuer" in (await site.api().post("/passwords/ana", json=password)).text
    link = (await site.post("/sign-in-links", account="ana"))["path"]
    assert (await site.visitor().get(link)).headers["location"] == "/admin"
    await site.api().delete("/identities/ana")
    assert not await is_signed_in(browser)
    await site.post("/passwords/ana", **password)


async def test_a_subject_that_a_stolen_admin_token_has_linked_is_revoked_with_it(site):
    await site.post("/accounts", login="ada", role="admin")
    since = time.time()
    await site.post("/identities/ada", subject="sub-hal")
    browser = await site.sign_in("sub-hal")
    await site.cluster.store.write(theft.revoke, since)
    assert site.account("ada").sso is None and not await is_signed_in(browser)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"forge": {"header": {"alg": "none"}}}, "algorithm"),
        ({"forge": {"header": {"alg": "HS256"}}}, "algorithm"),
        ({"forge": {"claims": {"iss": "https://id.example.org"}}}, "'iss'"),
        ({"forge": {"claims": {"azp": "another"}}}, "'azp'"),
        ({"forge": {"claims": {"aud": ["llmgw", "another"]}}}, "'azp'"),
        ({"forge": {"claims": {"nonce": None}}}, "'nonce'"),
        ({"forge": {"claims": {"exp": 1_000_000_000}}}, "expired"),
        ({"forge": {"claims": {"sub": "a\0b"}}}, "subject"),
        ({"answer": {"id_token": None}}, "no ID token"),
        ({"answer": {"id_token": "x.y"}}, "not valid"),
        ({"userinfo": {"sub": "sub-hal"}}, "about someone else"),
        ({"outage": {"path": "/me", "status": 500}}, "answers 500"),
        ({"outage": {"path": "/token", "status": 200, "body": "<html>"}}, "cannot use the answer"),
    ],
)
async def test_an_answer_that_proves_nothing_makes_no_account(site, provider, change, said):
    provider.change(**change)
    assert said in await site.refusal("sub-ana")
    assert site.logins() == []


async def test_the_issuers_clock_may_be_a_little_ahead(site, provider):
    provider.change(forge={"claims": {"iat": int(time.time()) + 600}})
    assert "future" in await site.refusal("sub-ana")
    provider.change(forge={"claims": {"iat": int(time.time()) + 60}})
    await site.sign_in("sub-ana")


async def test_a_callback_works_once_and_only_in_the_browser_that_began(site):
    own, fresh, other = site.visitor(), site.visitor(), site.visitor()
    callback = await site.to_callback(own, "sub-ana")
    others = httpx.URL(await site.to_callback(other, "sub-zoe"))
    for browser in (fresh, other):
        assert "not begun in this browser" in error_in(await browser.get(callback))
    assert "another issuer" in error_in(
        await other.get(others.copy_set_param("iss", "https://id.example.org"))
    )
    # PKCE: a stolen code is of no use under the thief's own state.
    stolen = others.copy_set_param("code", httpx.URL(callback).params["code"])
    assert "invalid_grant" in error_in(await other.get(stolen))
    assert site.logins() == []
    second_tab = await site.to_callback(own, "sub-ana")
    assert [(await own.get(url)).status_code for url in (callback, second_tab, callback)] == [303, 303, 403]


async def test_an_address_gets_only_so_many_wrong_codes_to_the_issuer(site, provider, monkeypatch):
    monkeypatch.setattr(service, "WRONG_CODES", 2)
    for _ in range(3):
        await site.sign_in("sub-ana")
    stranger = site.visitor("127.0.0.9")
    wrong = httpx.URL(await site.to_callback(stranger, "sub-zoe")).copy_set_param("code", "made-up")
    answers = await asyncio.gather(*(stranger.get(wrong) for _ in range(4)))
    assert sorted(answer.status_code for answer in answers) == [403, 403, 429, 429]
    await site.sign_in("sub-ana")


async def test_all_visitors_wait_for_one_call_to_a_hanging_issuer(site, provider, monkeypatch):
    monkeypatch.setattr(oidc, "ANSWER_WITHIN", 0.5)
    provider.change(outage="hanging")
    pages = await asyncio.gather(*(site.visitor().get("/admin/sign-in/sso") for _ in range(5)))
    assert {page.status_code for page in pages} == {503} and provider.change()["hanging"] == 1


async def test_a_scope_that_the_issuer_lists_but_denies_this_client_names_the_setting(site):
    browser = site.visitor()
    asked = httpx.URL((await browser.get("/admin/sign-in/sso")).headers["location"]).params
    page = await browser.get(
        asked["redirect_uri"], params={"state": asked["state"], "error": "invalid_scope"}
    )
    assert "`sso.scopes`" in error_in(page)


async def test_signing_in_never_leads_to_another_site(site):
    for wanted in ("//example.org", "https://example.org/admin", "/admin/" + "x" * 1000):
        assert (await site.attempt("sub-ana", next=wanted))[1].headers["location"] == "/admin"


async def test_behind_a_proxy_one_server_finishes_what_another_began(state, site, provider):
    first, second = (
        each.visitor(headers={"X-Forwarded-Proto": "https"}) for each in (site, Site(state, provider))
    )
    first.base_url = PROXIED
    callback = await site.to_callback(first, "sub-ana")
    assert callback.startswith(f"{PROXIED}/admin/sign-in/callback?")
    second.cookies = first.cookies
    assert "Secure" in (await second.get(callback)).headers["set-cookie"]
    assert site.logins() == ["ana"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"outage": "hanging"}, "does not answer"),
        ({"metadata": {"issuer": "https://id.example.org"}}, "calls itself"),
        ({"metadata": {"token_endpoint": "http://id.example.org/token"}}, "no https address"),
        ({"outage": {"path": "/jwks", "status": 200, "body": "{}"}}, "no usable keys"),
    ],
)
async def test_an_issuer_that_cannot_be_used_is_named_on_the_form(site, provider, monkeypatch, change, said):
    if change == {"outage": "hanging"}:
        monkeypatch.setattr(oidc, "ANSWER_WITHIN", 0.1)
    provider.change(**change)
    page = await site.visitor().get("/admin/sign-in/sso")
    assert page.status_code == 503 and said in error_in(page) and csrf_in(page)


@pytest.mark.long
async def test_a_private_authority_is_trusted_only_if_it_is_named(state, tmp_path):
    key, authority, pem = keys.new_key(), tmp_path / "ca.crt", tmp_path / "issuer.pem"
    issued = state.authority.issue_for_listener(
        as_names(["127.0.0.2"]), keys.load_key(key).public_key(), 3600
    )
    pem.write_text(key.decode() + issued)
    authority.write_text(state.authority.certificate)
    with Provider("https").running(PROXIED, tls=pem) as provider:
        with pytest.raises(Unavailable, match=r"name its authority as `sso\.ca`"):
            await Issuer(SsoSettings(**provider.settings)).discover()
        with pytest.raises(Unavailable, match="cannot read certificates"):
            await Issuer(SsoSettings(**provider.settings, ca=tmp_path / "none")).discover()
        assert (await Issuer(SsoSettings(**provider.settings, ca=authority)).discover()).keys
