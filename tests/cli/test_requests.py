import json
import time

import pytest

from llmgw.cli.moments import moment
from llmgw.proto.log_batch import Gap
from llmgw.util.errors import BadInput
from tests.support.logged import add_key, entry, id_of, log


async def test_requests_are_listed_across_pages_and_one_is_shown_whole(llmgw, state, served):
    key, now = add_key(state, "laptop", "uma"), time.time()
    entries = [entry(key, at=now - n) for n in range(1, 1200)]
    cut = entry(key, status=504, error="backend_timeout", replica="chat-1", total=90)
    await log(state, cut, *entries, gaps=[Gap("backlog", now - 20, now - 10, 3)])

    many = llmgw("ctl", "requests", "-n", 1100, "--json", env=served)
    assert [each["id"] for each in json.loads(many.stdout)] == [
        id_of(each) for each in [cut, *entries[:1099]]
    ]
    assert f"--before {id_of(entries[1098])}" in many.stderr
    assert "The log lacks 3 requests" in many.stderr
    _, row = llmgw("ctl", "requests", "--failed", "--account", "uma", env=served).stdout.splitlines()
    assert {id_of(cut), "laptop", "504", "1m30s", "backend_timeout"} <= set(row.split())
    assert (
        "the engine was silent for too long"
        in llmgw("ctl", "requests", "--id", id_of(cut), env=served).stdout
    )


def test_a_time_of_day_is_the_last_such_time_or_one_that_is_about_to_come():
    now = int(time.time())
    for offset in (-7200, 0, 300):
        assert moment("--since", time.strftime("%H:%M:%S", time.localtime(now + offset))) == now + offset
    assert moment("--since", time.strftime("%H:%M", time.localtime(now + 3 * 3600))) < now
    with pytest.raises(BadInput, match="is not a time"):
        moment("--since", "25:00")
