from llmgw.api.dashboard import pace
from llmgw.proto.traffic import Pace
from tests.dashboard.reading import MARKUP, get
from tests.dashboard.test_pages import check_is_safe


def listed(page):
    return [given["id"] for tag, given in page.elements if tag == "tr" and "id" in given]


async def test_the_page_filters_pages_back_and_shows_a_user_only_their_own(room):
    viewer, user = await room.browser("vera"), await room.browser("uma")
    first = await get(viewer, "/requests")
    every = listed(first) + listed(await get(viewer, "/requests", before=listed(first)[-1]))
    assert len(set(every)) == 120
    assert "The log lacks 1,234 requests" in first.text
    assert listed(await get(user, "/requests")) == every[1::2]
    assert len(listed(await get(viewer, "/requests", failed="true", account="ada"))) == 20
    assert listed(await get(viewer, "/requests", until="2020-01-01T14:02")) == []

    own = await get(user, "/requests", id=every[5])
    assert f"it hung up{MARKUP}; it was sent 2 times" in own.text
    check_is_safe(own)
    assert "No request matches" in (await get(user, "/requests", id=every[14])).text
    assert (await get(user, "/requests", account="ada")).status == 403
    assert "24 hexadecimal digits" in (await get(user, "/requests", id="req_12")).text
    assert "write a time as in" in (await get(user, "/requests", since="noon")).text
    assert "Prompt cached 64% of its tokens" in (await get(viewer, "/model", name="coder")).text


def test_the_verdict_names_what_held_requests_up():
    assert pace.verdict(Pace()) == []
    assert pace.verdict(Pace(queue_seconds=1, engine_seconds=9)) == [
        "Requests spent 90% of their time in the engine."
    ]
    queue, unserved, cache = pace.verdict(
        Pace(queue_seconds=3, engine_seconds=1, unserved=2, cache_peak=0.97)
    )
    assert "75% of their time in the queue" in queue
    assert unserved.startswith("2 requests ended in the queue")
    assert "97% full" in cache
