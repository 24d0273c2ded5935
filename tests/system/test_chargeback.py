"""From real requests to a report by group. Only nvidia-smi is a stand-in."""

import pytest

from tests.support.cluster import ONE_THREAD, chat_model
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.waiting import until

pytestmark = [pytest.mark.real, pytest.mark.long]


def test_a_group_is_charged_for_its_requests_and_the_other_gpu_is_idle(new_cluster, tmp_path):
    smi = NvidiaSmi(tmp_path / "nvidia-smi", gpus(2, power_draw=100))
    cluster = new_cluster().start(nvidia_smi=str(smi.path))
    cluster.apply(chat_model(aliases=["default"], profiles=[ONE_THREAD[0] | {"gpus": 1}]))
    cluster.run("ctl", "groups", "set", "bio")
    cluster.run("ctl", "accounts", "add", "ana", "--group", "bio")
    key = cluster.run("ctl", "keys", "create", "app", "--account", "ana").stdout.strip()
    answer = cluster.client(key).completions.create(model="default", prompt="Once", max_tokens=4)

    def charged():
        rows = {row["group"]: row for row in cluster.ctl("usage", "--by", "group")}
        return rows.get("bio", {}).get("gpu_hours") and rows

    rows = until(charged, "the GPU time")
    assert rows["bio"]["completion_tokens"] == answer.usage.completion_tokens
    assert rows["(idle)"]["gpu_hours"] >= rows["bio"]["gpu_hours"]
    for row in rows.values():
        assert (row["kwh"], row["estimated_kwh"]) == (pytest.approx(row["gpu_hours"] / 10, rel=0.01), 0)
