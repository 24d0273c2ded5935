"""Reports through the real admin listener: the command, the page, and what each role sees."""

import csv
import json
import time
from datetime import date
from xml.etree import ElementTree

import pytest

from llmgw.cli.usage_chart import draw
from llmgw.proto.chargeback import Charge
from tests.dashboard.reading import get
from tests.support.charges import add_gpu_node, add_member, meter, place, use

START = int(time.time()) // 60 * 60 - 300
LAB = "=lab <b>&"


@pytest.fixture(autouse=True)
def charged(config, listener):
    with listener.cluster.store.writing() as db:
        add_gpu_node(db, "a", [600, 600, 600, 60])
        place(db, "m", {"a": [0, 1, 2]})
        for login, group, tokens in (("uma", LAB, 100), ("otto", LAB, 100), ("vera", "secret", 300)):
            use(db, add_member(db, login, group), START + 10, tokens)
        meter(db, START, START + 60)


def test_a_report_by_group_as_a_table_json_csv_and_chart(llmgw, served, tmp_path):
    def run(*flags):
        return llmgw("ctl", "usage", *flags, env=served)

    table = run("--by", "group", "--chart", tmp_path / "usage.svg")
    assert table.stdout.splitlines()[-1].split() == [
        "(total)",
        "3",
        "500",
        "0",
        "0",
        "0.067",
        "0.031",
        "0.000",
    ]
    assert "measured" in table.stderr and "estimate" in table.stderr
    words = list(ElementTree.parse(tmp_path / "usage.svg").getroot().itertext())
    assert {LAB, "secret", "(idle)", "GPU-hours: 0.067 in all"} <= set(words)
    rows = [Charge(**row) for row in json.loads(run("--by", "group", "--json").stdout)]
    assert [(row.group, row.gpu_hours, row.kwh) for row in rows[:2]] == [
        (LAB, 0.02, 0.012),
        ("secret", 0.03, 0.018),
    ]
    lines = list(csv.DictReader(run("--by", "group", "--group", LAB, "--csv").stdout.splitlines()))
    assert [(line["group"], line["gpu_hours"]) for line in lines] == [(f"'{LAB}", "0.020000")]
    assert [line.split()[0] for line in run().stdout.splitlines()] == ["KEY", "of-otto", "of-uma", "of-vera"]


async def test_a_user_sees_their_own_part_of_a_group_and_nothing_else(listener):
    api, browser = listener.api("uma"), await listener.browser("uma")
    for by in ("key", "account", "group"):
        (row,) = (await api.get("/usage/report", params={"by": by})).json()
        assert (row["prompt_tokens"], row["gpu_hours"]) == (100, 0.01)
        texts = [(await get(browser, path, by=by)).html for path in ("/usage", "/usage.csv")]
        for text in (*texts, (await api.get("/usage.csv", params={"by": by})).text):
            assert "0.01" in text and not any(word in text for word in ("otto", "secret", "(idle)"))
    for path in ("/usage", "/usage/report", "/usage.csv", "/usage/series"):
        assert (await api.get(path, params={"account": "(idle)"})).status_code == 403
    assert (await api.get("/usage/report", params={"group": "secret"})).json() == []
    for login in ("vera", "otto", "ada"):
        assert len((await listener.api(login).get("/usage/report")).json()) == 3


async def test_the_page_takes_whole_days_and_refuses_nonsense(listener):
    browser, day = await listener.browser("vera"), date.fromtimestamp(START).isoformat()
    for last in (day, ""):
        page = await get(browser, "/usage", by="group", first=day, last=last)
        assert LAB in page.text and "(idle)" in page.text and "<b>&" not in page.html
    for first, last in (("2001-01-01", "2001-12-31"), ("8000-01-01", "")):
        assert "No key was used" in (await get(browser, "/usage", first=first, last=last)).text
    for query in ({"first": day, "last": "2001-01-01"}, {"first": "0001-01-01"}, {"last": day}, {"by": "x"}):
        assert (await get(browser, "/usage", **query)).status == 400


def test_a_chart_of_many_rows_keeps_their_total():
    row = {"gpu_hours": 1.0, "kwh": 0.0, "prompt_tokens": 0, "completion_tokens": 0}
    drawn = draw([{"account": f"u{n}", **row} for n in range(100)], "account", None, None)
    assert {"(70 others)", "GPU-hours: 100 in all"} <= set(ElementTree.fromstring(drawn).itertext())
