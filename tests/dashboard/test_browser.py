"""The dashboard in headless Chromium, against one real cluster."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium
from tests.dashboard.reading import MARKUP
from tests.support.cluster import Cluster, chat_model
from tests.support.waiting import until

pytestmark = pytest.mark.real

PASSWORD = "a long pass phrase"
PATIENCE = 90_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("dashboard"), shared_cache) as running:
        running.start(labels={"llmgw.io/rack": "r1"})
        running.apply(chat_model())
        running.admin.post("/accounts", {"login": "otto", "role": "operator"})
        running.admin.post("/passwords/otto", {"password": PASSWORD})
        yield running


@pytest.fixture(scope="module")
def signed_in(cluster):
    with chromium() as browser:
        page, complaints, asked = browser.new_page(), [], []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda said: "Content Security" in said.text and complaints.append(said.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(f"{cluster.admin_url}/admin/models")
        page.get_by_label("Login").fill("otto")
        page.get_by_label("Password").fill("a wrong one")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("wrong")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text("Models")
        yield page
    assert complaints == []
    assert [url for url in asked if not url.startswith(f"{cluster.admin_url}/admin")] == []


@pytest.fixture
def page(signed_in, cluster):
    signed_in.goto(f"{cluster.admin_url}/admin")
    return signed_in


def test_a_rack_is_held_and_released_each_after_its_dry_run(page, cluster):
    dialog, node = page.get_by_role("dialog"), page.locator("#node-n1")
    page.get_by_role("link", name="Hold rack:r1").click()
    dialog.get_by_label("Also move").check()
    expect(dialog.get_by_role("row", name=re.compile("unplaced chat n1 .* last replica"))).to_be_visible()
    dialog.get_by_label("Also move").uncheck()
    dialog.get_by_label("Reason").fill(MARKUP)
    expect(dialog).to_contain_text("Nothing would move.")
    assert cluster.node("n1")["claims"] == []
    dialog.get_by_role("button", name="Hold", exact=True).click()
    expect(node).to_have_class("node held")
    expect(page.locator("#rack-r1")).to_contain_text(MARKUP)
    (claim,) = cluster.node("n1")["claims"]
    assert (claim["owner"], claim["author"], claim["effect"]) == ("hold:rack:r1", "otto", "cordon")

    page.get_by_role("link", name="Release rack:r1").press("Enter")
    expect(dialog).to_contain_text("rack:r1 would be released")
    dialog.get_by_role("button", name="Release").press("Enter")
    expect(node).to_have_class("node llmgw")
    assert cluster.node("n1")["state"] == "ready"


def test_an_update_keeps_the_focus_the_typed_text_and_the_selection(page, cluster):
    node, search = page.locator("#node-n1"), page.get_by_role("searchbox")
    for key in ("/", "ArrowDown", "Space", "/", "n", "1", "ArrowLeft"):
        page.keyboard.press(key)
    cluster.admin.post("/nodes/n1/cordon", {})
    expect(node).to_have_class("node held")
    expect(search).to_be_focused()
    assert search.evaluate("field => [field.value, field.selectionStart]") == ["n1", 1]
    expect(node.get_by_role("checkbox")).to_be_checked()

    page.get_by_role("button", name="Uncordon").press("Enter")
    expect(page.get_by_role("dialog").get_by_label("Nodes")).to_have_value("n1")
    page.get_by_role("dialog").get_by_role("button", name="Uncordon").press("Enter")
    expect(node).to_have_class("node llmgw")


def test_a_filter_keeps_the_selection(page):
    page.locator("#node-n1").get_by_role("checkbox").check()
    page.get_by_role("searchbox").fill("no-such-node")
    expect(page.locator("[data-picked]")).to_have_text("1 selected, 1 not shown")
    page.get_by_role("button", name="Cordon", exact=True).click()
    expect(page.get_by_role("dialog").get_by_label("Nodes")).to_have_value("n1")
    page.keyboard.press("Escape")
    page.get_by_role("searchbox").fill("")
    expect(page.locator("#node-n1").get_by_role("checkbox")).to_be_checked()


def test_a_page_that_cannot_be_updated_says_so_and_recovers(page):
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_build_is_chosen_on_the_nodes_page(page, cluster):
    page.locator("#node-n1 a").click()
    page.get_by_label("Build of llamacpp", exact=True).select_option("cpu")
    page.get_by_role("button", name="Choose the build of llamacpp").click()
    page.get_by_role("button", name="Choose this build").click()
    expect(page.locator("#engine-llamacpp")).to_contain_text("cpu, chosen by otto")
    engine = cluster.node("n1")["engines"]["llamacpp"]
    assert (engine["choice"], engine["chosen_by"]) == ("cpu", "otto")


def test_the_playground_streams_through_the_gateway_under_the_callers_account(page, cluster):
    page.goto(f"{cluster.admin_url}/admin/model?name=chat")
    (replica,) = cluster.replicas(state="serving")
    prompt, note = page.get_by_label("Your message"), page.locator("#playground .note")
    page.get_by_label("Most tokens").fill("12")
    prompt.fill(f"What is the capital of France? {MARKUP}")
    prompt.press("Enter")
    expect(note).to_contain_text(replica["id"])
    expect(page.locator(".turn.user")).to_contain_text(MARKUP)
    pieces = page.locator(".turn.assistant").evaluate(
        "turn => [...turn.childNodes].map(node => node.nodeName)"
    )
    assert len(pieces) > 1 and set(pieces) == {"#text"}
    assert "sk-llmgw" not in page.content()
    (used,) = until(lambda: cluster.get("/usage"), "the usage")
    assert (used["account"], used["key"], used["model"]) == ("otto", "(playground)", "chat")
    expect(note).to_contain_text(f"{used['completion_tokens']} tokens")
    expect(page.get_by_role("img", name="Time to first token")).to_be_visible()
    expect(page.locator(".turn")).to_have_count(2)

    page.get_by_role("link", name="Logs").click()
    expect(page.get_by_label("The end of the log")).to_contain_text("slot")


def test_a_form_outlives_its_session_and_is_sent_after_signing_in_elsewhere(page, cluster):
    dialog = page.get_by_role("dialog")
    page.locator("#node-n1 a").click()
    page.get_by_role("link", name="Cordon").click()
    dialog.get_by_label("Reason").fill("typed with care")
    cluster.admin.delete("/sessions/otto")
    expect(page.locator("#stale")).to_contain_text("your session has ended")
    dialog.get_by_role("button", name="Cordon").click()
    expect(dialog.get_by_role("alert")).to_contain_text("Sign in from another tab")
    # This shares the page's cookies, as another tab would.
    page.request.get(cluster.admin_url + cluster.admin.post("/sign-in-links", {"account": "otto"})["path"])
    expect(page.locator("#stale")).to_be_hidden()
    dialog.get_by_role("button", name="Cordon").click()
    expect(page.locator("#claims")).to_contain_text("typed with care")


def test_signing_out_ends_the_session(page, cluster):
    cookies = page.context.cookies()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Password")).to_be_visible()
    page.context.add_cookies(cookies)
    page.goto(f"{cluster.admin_url}/admin")
    expect(page.get_by_label("Password")).to_be_visible()
    page.goto(cluster.run("ctl", "dashboard").stdout.strip())
    expect(page.get_by_role("link", name="Accounts")).to_be_visible()


def test_a_new_member_gets_from_the_home_page_to_an_answer_and_the_group_bounds_the_key(signed_in, cluster):
    cluster.ctl("groups", "set", "/hpc/Lab Müller", "--tokens", "1M/month", "--models", "chat")
    cluster.ctl("accounts", "add", "uma", "--group", "/hpc/Lab Müller")
    cluster.admin.post("/passwords/uma", {"password": PASSWORD})
    page = signed_in
    page.goto(cluster.admin_url + cluster.admin.post("/sign-in-links", {"account": "uma"})["path"])
    expect(page.locator("#model-chat")).to_contain_text("generate")
    page.get_by_role("link", name="Create a key").click()
    page.get_by_label("Name").fill("laptop")
    page.keyboard.press("Enter")
    key, line = page.get_by_label("The secret").input_value(), page.locator("#curl").text_content()
    page.get_by_role("link", name="Done").click()

    def curl():
        ran = subprocess.run(
            ["sh", "-c", line], env={"KEY": key, "PATH": os.defpath}, capture_output=True, check=True
        )
        return json.loads(ran.stdout)

    assert curl()["choices"][0]["message"]["content"]
    page.get_by_label("Most tokens").fill("4")
    page.get_by_label("Your message").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.locator("#playground .note")).to_contain_text("all in")
    until(lambda: cluster.get("/keys?account=uma")[0]["used_at"], "the key's last use")

    # With no waiting: each holds at the gateway when its command returns.
    cluster.admin.post("/groups", {"name": "/hpc/Lab Müller", "models": ["another"]})
    assert curl()["error"]["code"] == "model_not_allowed"
    assert cluster.client(key).models.list().data == []
    cluster.ctl("groups", "set", "/hpc/Lab Müller", "--all-models")
    assert [model.id for model in cluster.client(key).models.list()] == ["chat"]
    changed = cluster.ctl("keys", "set", "laptop", "--tokens", "0/day", "--rpm", "none")
    assert (changed["budget"], changed["group"]) == ("0/day", "/hpc/Lab Müller")
    assert curl()["error"]["code"] == "insufficient_quota"
