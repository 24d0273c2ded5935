"""Filters and live updates in headless Chromium, over a store full of nodes and usage."""

import csv

import pytest
from playwright.sync_api import expect

from llmgw.control.access import sign_in
from llmgw.control.maintenance import claims, facility
from llmgw.proto.maintenance import HoldRequest
from tests.dashboard.browser import chromium, served
from tests.support.admin import ROOT

pytestmark = pytest.mark.real

PATIENCE = 90_000
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, room):
    with room.cluster.store.writing() as db:
        link = sign_in.new_link(db, ROOT, None)
    with served(room.app) as address, browser.new_context(base_url=address) as context:
        page, complaints = context.new_page(), []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda said: "Content Security" in said.text and complaints.append(said.text))
        page.goto(link.path)
        expect(page.locator("#racks")).to_be_visible()
        yield page
    assert complaints == []


def test_the_csv_file_holds_what_the_page_is_filtered_to(page):
    def downloaded():
        with page.expect_download() as download:
            page.get_by_role("link", name="Download CSV").click()
        rows = csv.DictReader(download.value.path().read_text().splitlines())
        return sorted((row["account"], row["model"]) for row in rows)

    page.goto("/admin/usage")
    assert len(downloaded()) == 4
    page.locator("#rows").get_by_role("link", name="ada").first.click()
    assert [account for account, _ in downloaded()] == ["ada", "ada"]
    page.locator("#rows").get_by_role("link", name="gemma-27b").click()
    page.get_by_role("link", name="7d").click()
    expect(page.get_by_role("link", name="7d")).to_have_attribute("aria-current", "true")
    assert "period=7d" in page.get_by_role("link", name="Download CSV").get_attribute("href")
    assert downloaded() == [("ada", "gemma-27b")]


@pytest.mark.parametrize(("path", "tab"), [("/admin", "Slurm"), ("/admin/slurm", "lent")])
def test_the_selection_outlives_a_tab_and_a_search(page, path, tab):
    page.goto(path)
    count, tabs = page.locator("[data-picked]"), page.locator("#toolbar")
    page.get_by_label("Select gpu025").check()
    tabs.get_by_role("link", name=tab).click()
    expect(count).to_have_text("1 selected, 1 not shown")
    page.get_by_label("Select gpu032").check()
    page.get_by_role("searchbox").press_sequentially("gpu031", delay=150)
    expect(count).to_have_text("2 selected, 2 not shown")
    expect(page.get_by_role("searchbox")).to_have_value("gpu031")
    expect(page.get_by_label("Select gpu031")).not_to_be_checked()
    page.get_by_role("button", name="Reclaim").click()
    expect(page.get_by_role("dialog").get_by_label("Nodes")).to_have_value("gpu025 gpu032")
    page.keyboard.press("Escape")
    page.get_by_role("searchbox").fill("")
    expect(count).to_have_text("2 selected, 1 not shown")
    tabs.get_by_role("link", name="All").click()
    expect(count).to_have_text("2 selected")
    expect(page.get_by_label("Select gpu025")).to_be_checked()


def test_an_update_leaves_a_section_open_and_takes_the_focus_off_a_button_that_turns(page, room):
    page.locator("#problems summary").click()
    page.get_by_role("link", name="Hold rack:r1").focus()
    with room.cluster.store.writing() as db:
        facility.hold(db, room.cluster.config, "otto", HoldRequest(domain="rack:r1"))
    expect(page.get_by_role("link", name="Release rack:r1")).to_be_visible()
    expect(page.get_by_role("link", name="Release rack:r1")).not_to_be_focused()
    expect(page.locator("#problems details")).to_have_attribute("open", "")


def test_an_update_leaves_a_choice_that_is_not_yet_sent(page, room):
    page.goto("/admin/nodes/gpu001")
    build = page.get_by_label("Build of llamacpp", exact=True)
    build.select_option("cpu")
    build.focus()
    with room.cluster.store.writing() as db:
        claims.cordon_all(db, "otto", ["gpu001"], "a new fan")
    expect(page.locator("#claims")).to_contain_text("a new fan")
    expect(build).to_have_value("cpu")
    expect(build).to_be_focused()
