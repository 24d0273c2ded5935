import json
import time
from xml.etree import ElementTree

import pytest

from llmgw.proto.reports import Gpu
from llmgw.store import buckets, load_history
from tests.support.stored import add_model, add_node

FLEET = """\
nodes: [{id: n1, gpus: &gpus {count: 8}}, {id: n2, gpus: *gpus}, {id: n3, gpus: *gpus}, {id: n4, gpus: *gpus}]
models:
  - {name: chat, replicas: {min: 1, max: 9, target: 10}, profiles: [{engine: vllm, gpus: 8}]}
  - {name: legacy, endpoints: ["http://127.0.0.1:1/v1"]}
"""
SPIKE = """\
time,chat,legacy
2026-03-02 00:00,5,1
2026-03-02 03:00,5,1
2026-03-02 03:01,40,1
2026-03-02 04:00,40,1
"""


@pytest.fixture
def config(tmp_path):
    """No stand-in is needed, and its folder would be in the way of the real state."""
    return tmp_path / "server.yaml"


@pytest.fixture
def replay(llmgw, tmp_path):
    def replay(*flags, load=SPIKE):
        (tmp_path / "load.csv").write_text(load)
        return llmgw("plan", "-", "--replay", tmp_path / "load.csv", *flags, stdin=FLEET)

    return replay


def test_a_replay_lends_while_it_is_quiet_and_says_what_each_side_gets(replay, tmp_path):
    found = json.loads(replay("--json", "--spare-gpus", "8", "--notice", "5m").stdout)
    assert 1 <= len(found["loans"]) <= 2
    assert all(each["lent_at"] < 3600 and 10800 <= each["recalled_at"] <= 10900 for each in found["loans"])

    result = replay("--chart", tmp_path / "chart.svg", "--spare-gpus", "8", "--notice", "5m")
    assert result.returncode == 0 and "warning" not in result.stderr
    assert "4h of load on 32 GPUs, with 5m of notice, 8 spare GPUs and 3m to load" in result.stdout
    gains, losses = result.stdout.split("Slurm gains")[1].split("Inference loses")
    assert f"{found['lent_gpu_hours']:.0f} GPU-hours" in gains and f"in {len(found['loans'])} loan" in gains
    assert found["short_gpu_hours"] > 0 and f"{found['short_gpu_hours']:.2g} GPU-hours" in losses
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    assert {"Slurm had", "inference needed", "32", "02:00"} <= set(chart.itertext())
    assert {each.tag.partition("}")[2] for each in chart} == {"title", "desc", "rect", "text", "path"}


@pytest.mark.parametrize(
    ("flags", "load", "said"),
    [
        ((), SPIKE.replace("40", "many"), "load.csv, line 4: 'many' is not a number"),
        (("--load-time", "3"), SPIKE, "--load-time: '3' needs a unit"),
        (("--chart", "load.csv"), SPIKE, "the ending .svg"),
    ],
    ids=["load", "duration", "chart"],
)
def test_bad_input_is_refused(replay, flags, load, said):
    result = replay(*flags, load=load)
    assert (result.returncode, result.stdout) == (2, "") and said in result.stderr


def test_a_clusters_exports_are_replayed_with_its_scaling(llmgw, served, state, tmp_path):
    start = buckets.floor(time.time() - 3600, 60)
    with state.store.writing() as db:
        add_node(db, "n1", gpus=[Gpu(index=n, memory=2**36) for n in range(4)])
        add_model(db, "=chat", replicas={"min": 1, "max": 4, "target": 10}, profiles=[{"gpus": 1}])
        for minute, requests in ((-120, 99), (0, 30), (2, 30), (3, 0)):
            load_history.note(db, {"=chat": requests}, start + 60 * minute)
    load = llmgw("ctl", "export", "--load", "--since", "2h", env=served)
    assert [line.partition(",")[2] for line in load.stdout.splitlines()] == ["'=chat", "30", "", "30", "0"]
    assert "1 minute" in load.stderr

    (tmp_path / "fleet.yaml").write_text(llmgw("ctl", "export", env=served).stdout)
    result = llmgw("plan", tmp_path / "fleet.yaml", "--replay", "-", "--json", stdin=load.stdout)
    assert "unknown in 1 row" in result.stderr
    assert 9 <= json.loads(result.stdout)["needed_gpu_hours"] * 60 <= 10
