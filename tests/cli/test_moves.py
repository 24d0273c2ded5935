import json
import time

from llmgw.proto.insight import Move
from llmgw.proto.maintenance import Moving


def moving(*moves):
    return Moving(operation="drain/n1", nodes=["n1"], grace_ends=None, deadline=None, moves=list(moves))


def move(replica, action, at=None):
    goes_to = [{"node": "n2", "gpus": [0]}] if action == "move" else []
    return Move(action=action, model="chat", replica=replica, goes_to=goes_to, at=at, reason="the grace ends")


def test_a_drain_names_each_replica_that_stops_before_another_serves_in_its_place(api, llmgw):
    soon = time.time() + 600
    moves = [move("a", "stop", soon), move("b", "move", soon), move("c", "move")]
    api.on_action("POST /nodes/drain", [moving(*moves)], moves=moves, operations=["drain/n1"])
    first, second, rest = llmgw("ctl", "drain", "n1", "--no-wait").stderr.splitlines()
    assert first.startswith("a (chat) has nowhere to go, and is stopped at")
    assert second.startswith("b (chat) is stopped at")
    assert "before its replacement on n2[0] serves" in second
    assert rest.startswith("Follow it")


def test_json_may_stand_before_the_facilitys_subcommand(api, llmgw):
    api.on_action("POST /facility/release", released := {"domain": "rack:r1", "still_out": {}})
    assert json.loads(llmgw("ctl", "facility", "--json", "release", "rack:r1").stdout) == released
    assert llmgw("ctl", "facility", "release", "rack:r1").stdout == "done\n"
