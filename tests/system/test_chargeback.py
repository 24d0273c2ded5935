"""From real requests to a report by group. Only nvidia-smi is a stand-in."""

import pytest

from tests.support.sick_gpus import SickRoom
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.long]


def test_a_group_is_charged_for_its_requests_and_the_spare_gpu_is_idle(new_cluster):
    cluster = SickRoom(new_cluster()).cluster
    cluster.run("ctl", "groups", "set", "bio")
    cluster.run("ctl", "accounts", "add", "ana", "--group", "bio")
    key = cluster.run("ctl", "keys", "create", "app", "--account", "ana").stdout.strip()
    answer = cluster.client(key).completions.create(model="chat", prompt="Once", max_tokens=4)

    def charged():
        rows = {row["group"]: row for row in cluster.ctl("usage", "--by", "group")}
        return rows.get("bio", {}).get("gpu_hours") and rows

    rows = until(charged, "the GPU time")
    assert rows["bio"]["completion_tokens"] == answer.usage.completion_tokens
    assert rows["(idle)"]["gpu_hours"] >= rows["bio"]["gpu_hours"] / 2
    # Nodes round each GPU's draw to 10 W.
    for row in rows.values():
        assert (row["kwh"], row["estimated_kwh"]) == (pytest.approx(row["gpu_hours"] * 0.07, rel=0.01), 0)
