"""The server's machine is lost, and another takes its address. The nodes and their engines are real."""

import json
import signal
import sys

import pytest

from llmgw.config import yamlfile
from tests.support.cluster import Cluster, alive, chat_model
from tests.support.temporal import Temporal
from tests.support.waiting import until

NEXT_TEMPORAL = """
from llmgw.server.embedded import process
program = process.fetch(process.Cache(process.Path(process.os.environ["LLMGW_CACHE"])), lambda _: None)
process.VERSION, process.fetch = "99.0", lambda *_: program
from llmgw.cli.main import main
main()
"""


def pids(cluster):
    return {replica["id"]: replica["shards"][0]["pid"] for replica in cluster.get("/replicas")}


def in_place_of(old, folder, file, key, **own):
    """It has nothing of the old machine's but the backup, and its address."""
    same = {name: old.settings[name] for name in ("admin_listen", "agent_listen")}
    new = Cluster(folder, old.cache, **same)
    new.config.write_text(yamlfile.dump({"state_dir": str(folder), "listen": new.settings["listen"]} | own))
    said = new.run("server", "restore", file).stderr
    assert ("are valid again" in said, "ends every llmgw workflow" in said) == (
        True,
        "temporal" in old.settings,
    )
    new._key = key
    new.start_server()
    return new


def test_nothing_newer_is_touched_until_the_operator_has_confirmed(
    new_cluster, tmp_path, postgres, shared_cache
):
    with Temporal(tmp_path / "temporal", shared_cache) as temporal:
        old = new_cluster(store=postgres.database(), temporal=temporal.settings).start()
        old.apply(chat_model())
        key, (kept,) = old.key, pids(old)
        old.run("server", "backup", file := tmp_path / "backup")
        old._key = old.admin.post("/keys", {"name": "newer"})["key"]
        old.issue("n2")
        old.start_agent("n2")
        old.apply(chat_model("newer"))
        until(lambda: old.answers("newer") and old.node("n2"))
        before = pids(old)
        # Temporal is left with a stop that is queued for the node, of a replica that the backup wants.
        old.kill("n1")
        old.admin.post("/scale", {"model": "chat", "replicas": 0})
        until(lambda: "stopping on n1" in old.get(f"/operations/replica/{kept}")["step"])
        old.kill("server")

        with in_place_of(old, tmp_path / "new", file, key, store=postgres.database()) as new:
            until(lambda: (seen := new.get("/restore"))["differences"] and seen["unheard"] == ["n1"])
            old.start_agent("n1")
            until(lambda: not new.get("/restore")["unheard"])
            assert "a restore waits" in new.run("ctl", "nodes").stderr
            shown = new.run("server", "confirm-restore", "--dry-run")
            assert "joined after the backup" in shown.stdout
            assert "of newer is newer than the backup" in shown.stdout
            new.start_gateway()
            until(lambda: new.answers("newer") and new.answers("chat"))
            assert old.answers("newer"), "a gateway that survived keeps its table, with the newer key"
            assert new.get("/restore")["paused"]
            assert all(map(alive, before.values()))

            assert "are valid again" in new.run("server", "confirm-restore", "--yes").stderr
            until(lambda: pids(new) == {kept: before[kept]})
            assert [id for id, pid in before.items() if alive(pid)] == [kept]
            until(lambda: [node["state"] for node in new.get("/nodes")] == ["ready", "ready"])
            until(lambda: not old.answers("chat"), "the end of the newer key")
            old._key = key
            assert old.answers("chat")


@pytest.mark.long
def test_a_revoked_key_is_revived_only_when_confirmed_and_a_new_temporal_takes_over_a_drain(
    new_cluster, tmp_path
):
    old = new_cluster().start()
    old.apply(chat_model())
    key, before = old.key, pids(old)
    made = json.loads(old.run("server", "backup", tmp_path / "backup", "--json").stdout)
    assert made["size"] == (tmp_path / "backup").stat().st_size
    revoked = old.run("ctl", "keys", "revoke", key)
    assert key not in revoked.stdout + revoked.stderr
    until(lambda: not old.answers())
    old.kill("server")
    with in_place_of(old, tmp_path / "new", tmp_path / "backup", key) as new:
        new.start_gateway()
        seen = until(lambda: not (seen := new.get("/restore"))["unheard"] and seen)
        assert (seen["differences"], seen["keys_withheld"]) == ([], True)
        assert "--yes" in new.run("server", "confirm-restore", status=1).stderr
        assert (new.get("/restore")["paused"], new.answers(), old.answers()) == (True, None, None)
        new.run("server", "confirm-restore", "--yes")
        until(new.answers)
        assert (pids(new), new.node("n1")["state"]) == (before, "ready")

        drain = new.admin.post("/nodes/n1/drain", {"grace": "1h", "deadline": "15s"})
        until(lambda: new.get("/operations/drain/n1")["step"] != "queued")
        new.kill("server", signal.SIGTERM)
        new.spawn("server", "server", "run", program=[sys.executable, "-c", NEXT_TEMPORAL])
        until(lambda: new.node("n1").get("state") == "drained")
        assert not any(map(alive, before.values()))
        (stop,) = [event for event in new.get("/events") if event["what"].startswith("stopping replica")]
        assert stop["at"] >= drain["deadline"]
        databases = {each.name for each in new.folder.glob("temporal/*.db")}
        assert databases == {"temporal-99.0.db"}
