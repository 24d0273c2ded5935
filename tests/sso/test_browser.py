"""Chromium, a real server and gateway, and the real provider."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium
from tests.sso.provider import Provider
from tests.support.cluster import PLAIN_HTTP, Cluster
from tests.support.waiting import until

pytestmark = pytest.mark.real
PASSWORD = "plum violin harbour"
PATIENCE = 90_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def running(tmp_path_factory, shared_cache):
    provider = Provider()
    sso = provider.settings | {"check_every": "2s", "grace": "2s"}
    with Cluster(tmp_path_factory.mktemp("sso"), shared_cache, sso=sso) as cluster:
        # Before the issuer, without which a server must start.
        cluster.start_server()
        cluster.start_gateway()
        with provider.running(cluster.admin_url), chromium() as browser:
            yield cluster, provider, browser.new_page()


@pytest.fixture
def cluster(running):
    return running[0]


@pytest.fixture
def provider(running):
    running[1].reset()
    return running[1]


@pytest.fixture
def page(running, provider):
    running[2].context.clear_cookies()
    running[2].set_default_timeout(PATIENCE)
    return running[2]


def go_to_issuer(page, cluster):
    page.goto(f"{cluster.admin_url}/admin/account")
    page.get_by_role("link", name="Sign in with single sign-on").click()


def answer_issuer(page, subject):
    page.get_by_label("Who").fill(subject)
    page.get_by_role("button", name="Continue").click()


def sign_in(page, cluster, subject):
    go_to_issuer(page, cluster)
    answer_issuer(page, subject)


def accounts(cluster):
    return {each["login"]: each for each in cluster.admin.get("/accounts")}


def test_a_wrong_state_nonce_audience_or_signature_lets_nobody_in(page, cluster, provider):
    for forge, said in (
        ({"claims": {"nonce": "another"}}, "'nonce'"),
        ({"claims": {"aud": "another"}}, "'aud'"),
        ({"key": "other"}, "bad_signature"),
    ):
        provider.change(forge=forge)
        sign_in(page, cluster, "sub-zoe")
        expect(page.get_by_role("alert")).to_contain_text(said)
    provider.change(forge=None)
    begun = page.request.get(f"{cluster.admin_url}/admin/sign-in/sso", max_redirects=0).headers["location"]
    page.goto(str(httpx.URL(begun).copy_set_param("state", "another")))
    answer_issuer(page, "sub-zoe")
    expect(page.get_by_role("alert")).to_contain_text("not begun in this browser")
    assert "zoe" not in accounts(cluster)
    assert [each for each in page.context.cookies() if each["name"].startswith("llmgw_session")] == []


def test_an_admin_signs_in_before_and_after_the_issuer_replaces_its_key(page, cluster, provider):
    for _ in range(2):
        sign_in(page, cluster, "sub-hal")
        expect(page.get_by_role("heading", level=1)).to_have_text("Accounts / hal")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Sign in to llmgw")
        provider.change(rotate=True)


def test_the_key_of_someone_disabled_stops_at_the_gateway_until_they_sign_in_again(page, cluster, provider):
    sign_in(page, cluster, "sub-ana")
    expect(page.get_by_role("heading", level=1)).to_have_text("ana")
    key = cluster.admin.post("/keys", {"name": "app", "account": "ana"})["key"]

    def call():
        return httpx.get(f"{cluster.url}/models", headers={"Authorization": f"Bearer {key}"}, **PLAIN_HTTP)

    assert call().status_code == 200
    provider.disable("sub-ana")
    until(lambda: call().status_code == 401, "the key's end")
    assert "sign in to llmgw's dashboard" in call().json()["error"]["message"]
    assert "suspended" in cluster.run("ctl", "accounts", "list").stdout
    page.context.clear_cookies(domain="127.0.0.2")
    sign_in(page, cluster, "sub-ana")
    expect(page.get_by_role("alert")).to_contain_text("access_denied: <b>disabled</b>")
    provider.reset()
    sign_in(page, cluster, "sub-ana")
    until(lambda: call().status_code == 200, "the key's return")


def test_while_the_issuer_is_down_the_admin_token_a_link_and_a_password_work(page, cluster, provider):
    provider.change(outage="closed")
    until(lambda: "sso_failing" in [each["kind"] for each in cluster.admin.get("/status")], "the problem")
    cluster.admin.post("/accounts", {"login": "otto"})
    page.goto(cluster.admin_url + cluster.admin.post("/sign-in-links", {"account": "otto"})["path"])
    page.get_by_label("New password", exact=True).fill(PASSWORD)
    page.get_by_label("The new password again").fill(PASSWORD)
    page.get_by_role("button", name="Set").click()
    until(lambda: accounts(cluster)["otto"]["has_password"], "the password")
    page.context.clear_cookies()
    go_to_issuer(page, cluster)
    expect(page.get_by_role("alert")).to_contain_text("cannot reach")
    page.get_by_label("Login").fill("otto")
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("otto")
