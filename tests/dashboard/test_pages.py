import re
import time
from datetime import time as clock
from urllib.parse import urlsplit

import pytest
from fastapi.routing import iter_route_contexts

from llmgw.api import dashboard
from llmgw.api.dashboard import charts, wording
from llmgw.api.dashboard.slurm import week_of
from llmgw.control.maintenance import claims, drains, facility
from llmgw.control.restore import waiting
from llmgw.proto.calls import Progress
from llmgw.proto.maintenance import DrainRequest, HoldRequest, drain_ref
from llmgw.proto.slurm import Window
from llmgw.proto.traffic import Batch, ModelTraffic, UsagePoint
from llmgw.store import demand, operations, traffic
from tests.dashboard import seed
from tests.dashboard.reading import MARKUP, Page, get
from tests.support import stored
from tests.support.admin import Listener

LISTS = ["", "/models", "/slurm", "/operations", "/events", "/usage", "/keys", "/accounts", "/account"]
LLAMA = f"llama-70b{MARKUP}"


def check_is_safe(page):
    for tag, given in page.elements:
        assert tag != "x-evil" and not [name for name in given if re.match("x-evil|on|style$", name)], given
        assert tag != "script" or given["src"].startswith("/admin/static/")
        for name in ("href", "src", "action", "formaction"):
            assert given.get(name, "/admin").startswith(("/admin", "/temporal/", "#")), given
    ids = [given["id"] for _, given in page.elements if "id" in given]
    assert len(ids) == len(set(ids)), "live updates tell elements apart by their ids"
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]


async def crawl(browser):
    """Follows one link of each shape, and always one that holds markup."""
    pages, shapes, queue = (
        {},
        set(),
        ["/admin/keys", "/admin/nodes/gpu014", f"/admin/nodes/{seed.name_of(1, 4)}"],
    )
    queue = queue if (await get(browser, "")).status == 200 else queue[:1]
    for address in queue:
        pages[address] = page = Page(await browser.get(address))
        for link in page.links(dialogs=True) + page.links(dialogs=False):
            parts = urlsplit(link)
            shape = re.sub(r"gpu\d+", "", parts.path), re.sub("=[^&]*", "", parts.query), "evil" in link
            if link.startswith("/admin") and parts.path != "/admin/usage.csv" and shape not in shapes:
                shapes.add(shape)
                queue.append(link)
    return pages


async def test_every_page_of_an_empty_cluster_says_that_it_is_empty(state):
    browser = await Listener(state).browser()
    pages = {path: await get(browser, path) for path in LISTS}
    for path, page in pages.items():
        assert page.status == 200, path
        check_is_safe(page)
    assert "llmgw node add" in pages[""].text and "all well" not in pages[""].text
    assert "No model is deployed" in pages["/models"].text
    assert "Slurm is off" in pages["/slurm"].text
    assert "No key was used" in pages["/usage"].text
    assert "admin token" in pages["/account"].text


async def test_every_link_of_a_full_cluster_leads_to_a_page_on_which_markup_stays_text(room):
    browser = await room.browser("ada")
    pages = await crawl(browser)
    for address, page in pages.items():
        assert page.status == 200, (address, page.text)
        check_is_safe(page)
    showing = {urlsplit(address).path for address, page in pages.items() if MARKUP in page.text}
    assert showing >= {
        f"/admin{path}" for path in (*LISTS[:2], *LISTS[3:7], "/model", "/nodes/gpu014", "/scale")
    }
    log = await get(browser, "/logs", target="finetune")
    assert f"ERROR torch.OutOfMemoryError: CUDA out of memory{MARKUP}" in log.text and "\x1b" not in log.html
    check_is_safe(log)


async def test_markup_in_an_address_stays_text_on_every_route(room):
    browser = await room.browser("ada")
    names = (
        "q",
        "who",
        "name",
        "model",
        "id",
        "target",
        "domain",
        "nodes",
        "login",
        "account",
        "key",
        "engine",
    )
    for route in iter_route_contexts(dashboard.router.routes):
        if "GET" in route.methods and not route.path.endswith(("csv", "{name}")):
            page = Page(await browser.get(route.path.format(id=MARKUP), params=dict.fromkeys(names, MARKUP)))
            assert page.status in (200, 400, 404), route.path
            check_is_safe(page)
    assert (await get(browser, "/model", name="a\0b")).status == 400
    assert "period" in (await get(browser, "/usage", period="ever")).text
    assert (await get(browser, "/events", before="x")).status == 400


@pytest.mark.parametrize("login", ["vera", "uma"])
async def test_a_role_is_shown_no_link_to_what_it_may_not_do(room, login):
    pages = await crawl(await room.browser(login))
    assert {address: page.status for address, page in pages.items() if page.status not in (200, 303)} == {}
    assert not [address for address, page in pages.items() if re.search("/temporal|formaction", page.html)]


async def test_a_viewer_sees_neither_logs_nor_the_playground(room):
    operator, viewer = await room.browser("otto"), await room.browser("vera")
    for path, query in (("/model", {"name": "finetune"}), ("/operation", {"id": "model/finetune"})):
        assert "OutOfMemoryError" in (await get(operator, path, **query)).text
        assert "OutOfMemoryError" not in (await get(viewer, path, **query)).html
    assert (await get(operator, "/model", name="coder")).by_id("playground")
    assert not (await get(viewer, "/model", name="coder")).by_id("playground")


async def test_a_user_sees_only_their_own_keys_and_usage(room):
    browser = await room.browser("uma")
    assert (await browser.get("/admin")).headers["location"] == "/admin/home"
    for path in ("/keys", "/usage", "/usage.csv"):
        page = await get(browser, path)
        assert "notebook" in page.html and "assistant" not in page.html
    for path, query in (
        ("/usage", "account"),
        ("/usage.csv", "account"),
        ("/account", "login"),
        ("/ssh-keys", "login"),
    ):
        assert (await get(browser, path, **{query: "otto"})).status == 403


async def test_only_an_admin_gets_links_to_temporal(room):
    link = f"/temporal/namespaces/{room.cluster.config.namespace}/workflows/drain%2Fgpu007"
    for path, query in (("/operations", {}), ("/operation", {"id": "drain/gpu007"})):
        assert link in (await get(await room.browser("ada"), path, **query)).links(dialogs=False)
        assert "/temporal" not in (await get(await room.browser("otto"), path, **query)).html


async def test_the_cluster_page_leads_with_what_is_wrong_and_how_to_mend_it(room):
    with room.cluster.store.writing() as db:
        demand.forget(db, time.time() + 86400)
        burst = {"coder": ModelTraffic(requests={"failed": 9000})}
        traffic.add(db, [Batch(sender="g", number=1, at=time.time(), models=burst)], time.time())
    page = await get(await room.browser("otto"), "")
    wrong = page.text.partition("Nodes in service")[0]
    for words in (
        "silent gateway none is heard",
        "failing requests 9,000 of",
        "unplaced deepseek-v3",
        "failed finetune",
        "lost gpu004",
        "unhealthy gpu014 GPU 5 has uncorrectable ECC errors",
        "over power rack:r3",
        "llamacpp failed gpu011",
    ):
        assert words in wrong
    assert wrong.index("lost gpu004") < wrong.index("llamacpp failed")
    assert {"/admin/drain?nodes=gpu014", "/admin/hold?domain=rack%3Ar3"} <= set(page.links(dialogs=True))


async def test_the_status_lists_what_the_cluster_page_does(room):
    listed = (await room.api().get("/status")).json()
    page = await get(await room.browser("vera"), "")
    assert f"({len(listed)}) Cluster" in page.html
    assert [each["severity"] for each in listed] == sorted(each["severity"] for each in listed)
    assert all(each["subject"] in page.text and each["fix"] for each in listed)
    (unplaced,) = [each for each in listed if each["subject"] == "deepseek-v3"]
    assert "llmgw ctl explain-placement deepseek-v3" in unplaced["fix"]


async def test_no_page_names_a_command_or_a_flag_for_which_it_has_a_control(room):
    config = room.cluster.config
    with room.cluster.store.writing() as db:
        facility.hold(db, config, "otto", HoldRequest(domain="rack:r3"))
        facility.hold(db, config, "otto", HoldRequest(domain="pdu:p1", drain=True))
        stored.reconcile(db, room.cluster)
        steps = [drains.status(db, node, "hold:pdu:p1", 0).words for node in ("gpu001", "gpu004", "gpu017")]
        for node, step in zip(("gpu001", "gpu004", "gpu017"), steps, strict=True):
            operations.note_progress(db, Progress(id=drain_ref(node, "hold:pdu:p1").id, step=step))
        waiting.begin(db, 1000.0)
    assert "--deadline" in " ".join(steps) and "llmgw ctl models" in " ".join(steps)
    browser = await room.browser("ada")
    pages = await crawl(browser)
    for id in ("hold/rack:r3", "hold/pdu:p1", "model/deepseek-v3"):
        pages[id] = await get(browser, "/operation", id=id)
    for address, page in pages.items():
        if not any(tag == "form" and "data-sheet" in given for tag, given in page.elements):
            assert not re.findall(r".{0,40}(?:llmgw (?:ctl|node|server) | --[a-z]).{0,40}", page.text), (
                address
            )
    assert "only “Drain” has the nodes confirm" in pages["hold/rack:r3"].text


@pytest.mark.parametrize(
    "text", ["raise --max-model-len", "try --deadline-ms", "run `llmgw node remove n1 --uninstall`"]
)
def test_an_engines_flag_and_a_command_with_no_control_are_left_alone(text):
    assert wording.message(text) == text


async def test_a_countdown_to_a_last_replica_has_the_button_that_ends_it(state):
    with state.store.writing() as db:
        stored.add_node(db, "n1", labels={"llmgw.io/rack": "r1"})
        stored.add_model(db)
        stored.reconcile(db, state)
        stored.serve_all(db)
        drains.drain(db, state.config, "otto", "n1", DrainRequest(deadline=3600))
    page = await get(await Listener(state).browser(), "")
    assert "loses its last replica m the drain of n1 stops it at" in page.text
    assert "/admin/uncordon?nodes=n1" in page.links(dialogs=True) and "all well" not in page.text


async def test_each_node_is_marked_with_who_has_it_and_can_be_filtered(room):
    browser = await room.browser("vera")

    async def shown(**query):
        page = await get(browser, "", **query)
        return {g["id"][5:]: g["class"][5:] for _, g in page.elements if g.get("id", "").startswith("node-")}

    every = await shown()
    assert len(every) == 32
    assert [every[id] for id in ("gpu001", "gpu004", "gpu007", "gpu009", "gpu014", "gpu032")] == [
        *("llmgw", "unhealthy", "held", "held", "unhealthy", "slurm")
    ]
    assert list(await shown(who="unhealthy")) == ["gpu004", "gpu014"]
    assert list(await shown(q="rack:r1", who="held")) == ["gpu007"]
    assert list(await shown(q="ecc H100")) == ["gpu014"]


async def test_a_whole_domain_does_not_match_those_that_start_with_it(state):
    with state.store.writing() as db:
        for rack in ("r10", "r2", "r1"):
            stored.add_node(db, f"in-{rack}", labels={"llmgw.io/rack": rack})
    browser = await Listener(state).browser()
    assert re.findall(r"in-r\d+", (await get(browser, "")).text) == ["in-r1", "in-r2", "in-r10"]
    assert re.findall(r"in-r\d+", (await get(browser, "", q="rack:r1")).text) == ["in-r1"]
    assert "Nothing needs attention" in (await get(browser, "")).text


async def test_a_refresh_that_shares_a_reading_still_shows_the_latest_command(room):
    browser = await room.browser("vera")
    browser.headers["X-Llmgw-Live"] = "1"
    assert (await get(browser, "")).by_id("node-gpu001")["class"] == "node llmgw"
    await room.cluster.store.write(claims.cordon_all, "otto", ["gpu001"], "")
    assert (await get(browser, "")).by_id("node-gpu001")["class"] == "node held"


async def test_a_models_page_says_why_it_is_unplaced_and_draws_its_traffic(room):
    browser = await room.browser("vera")
    assert re.search(
        "Why it turns them down.*no b200 GPU", (await get(browser, "/model", name="deepseek-v3")).text
    )
    drawn = [
        g["aria-label"]
        for _, g in (await get(browser, "/model", name=LLAMA)).elements
        if g.get("role") == "img"
    ]
    titles = ["Requests a minute", "Tokens a second", "Time to first token", "Whole request"]
    titles += ["Mean time of a request", "Tokens a second for one request", "The engine's cache"]
    assert [label.partition(".")[0] for label in drawn] == titles


def test_a_chart_scales_to_a_round_top_and_breaks_where_nothing_was_measured():
    points = [
        UsagePoint(at=60 * n, step=60, requests=0, prompt_tokens=0, completion_tokens=0) for n in range(5)
    ]
    chart = charts.draw("t", points, {"a": [0, 170, None, None, 100]})
    assert chart.levels == [(0, "200"), (50, "100"), (100, "0")]
    assert chart.lines[0].path == "M10.0 100.0L30.0 15.0M80.0 50.0L100.0 50.0"
    assert not charts.of_usage(points)[0].has_data
    busy = [point.model_copy(update={"requests": 30, "prompt_tokens": 600}) for point in points]
    assert [each.summary.partition(": ")[2] for each in charts.of_usage(busy)] == [
        "requests 30",
        "prompt 10, completion 0",
    ]


def test_a_window_that_runs_past_sunday_goes_on_at_the_start_of_the_week():
    window = Window(days=[6], opens=clock(12), closes=clock(12), zone="UTC")
    assert week_of(window) == [(92.86, 7.14), (0, 7.14)]


def test_amounts_and_gpu_numbers_are_short():
    assert [wording.amount(n) for n in (0, 0.25, 999, 999.7, 1234, 999_999)] == [
        "0",
        "0.25",
        "999",
        "1k",
        "1.23k",
        "1M",
    ]
    assert wording.ranges([7, 0, 1, 2, 4]) == "0-2,4,7"
