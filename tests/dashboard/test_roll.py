from llmgw.control.rolls import progress, requests
from llmgw.proto.reports import FEATURES
from llmgw.proto.rolls import RollRequest, ScriptFile
from llmgw.store import scripts
from tests.dashboard.reading import MARKUP, get
from tests.dashboard.test_pages import check_is_safe
from tests.support.stored import add_node, at_once


async def test_a_roll_is_shown_node_by_node_and_its_output_only_to_admins(room):
    viewer, admin, config = await room.browser("vera"), await room.browser("ada"), room.cluster.config
    assert "No roll has run" in (await get(viewer, "/roll")).text
    with room.cluster.store.writing() as db:
        for id in ("x1", "x2"):
            add_node(db, id, own_unit=True, features=FEATURES, kernel="6.1.0-40")
        request = RollRequest(
            nodes=["x1", "x2"], run=ScriptFile(name="update.sh", text="true"), reason=MARKUP
        )
        at_once(db, requests.prepare, config, "ada", request)
        progress.begin_turn(db, config, "x1")
        scripts.keep_output(db, "x1", "script", f"hunter2 {MARKUP}")
    for query in ({}, {"node": "x1"}):
        page = await get(viewer, "/roll", **query)
        assert "x1 running 6.1.0-40 queued x2 waiting" in page.text and "hunter2" not in page.html
    page = await get(admin, "/roll")
    assert f"hunter2 {MARKUP}" in page.text and "/admin/cancel?id=roll" in page.links(dialogs=True)
    check_is_safe(page)
