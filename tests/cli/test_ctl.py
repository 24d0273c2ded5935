import json
import os
import re
import signal
import time
from pathlib import Path

from llmgw import __version__
from llmgw.proto import views
from tests.cli.views import change, node, operation

MODELS = "models:\n- name: chat\n  source: hf:a/b\n  profiles: [{memory: 1GiB, args: [--temp, 0.70]}]\n"


def log(replica, text, offset=0, error=None):
    return views.ReplicaLog(replica=replica, text=text, offset=offset, error=error)


def test_the_version_is_shown(llmgw):
    assert llmgw("--version").stdout == f"llmgw {__version__}\n"


def test_listing_nodes_loads_no_slow_library(api, llmgw):
    api.on("GET /restore", {"waiting": False})
    api.on("GET /nodes", [node()])
    result = llmgw("ctl", "nodes", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"pydantic", "rich", "httpx", "temporalio", "sqlalchemy", "grpc", "asyncio"}
    assert "512 GiB  2 x h100  llamacpp (installing)" in result.stdout


def test_text_from_elsewhere_cannot_steer_the_terminal(api, llmgw):
    reason = "\x1b[2J\x1b]0;title\x07[red]fan\r\nforged\x9b\u202e"
    api.on("GET /nodes", [node(reason)])
    _, row = llmgw("ctl", "nodes").stdout.splitlines()
    assert row.endswith(r"cordon by operator: [red]fan forged\x9b\u202e")
    assert json.loads(llmgw("ctl", "nodes", "--json").stdout)[0]["claims"][0]["reason"] == reason


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_explained(api, llmgw):
    api.on("GET /nodes", [node()])
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, Path("/dev/full").open("w") as full:
        assert llmgw("ctl", "nodes", stdout=closed, env={"PYTHONUNBUFFERED": ""}).stderr == ""
        result = llmgw("ctl", "nodes", stdout=full, env={"PYTHONUNBUFFERED": ""})
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "is full" in result.stderr


def test_a_failed_replica_shows_its_exit_code_and_log(api, llmgw):
    shard = views.ShardView(node="gpu01", gpus=[0, 1], pid=None)
    api.on(
        "GET /replicas",
        [
            views.ReplicaView(
                id="chat-1",
                model="chat",
                version=1,
                state="failed",
                shards=[shard],
                detail="",
                restarts=4,
                exit_code=139,
                log_tail="loading\nout of memory\n",
                created_at=0,
            )
        ],
    )
    out = llmgw("ctl", "replicas").stdout
    assert "gpu01:0,1" in out
    assert out.endswith("chat-1 failed with exit code 139\n    loading\n    out of memory\n")


def test_models_show_how_many_serve(api, llmgw):
    api.on(
        "GET /models",
        [
            views.ModelView(
                name="chat",
                source="hf:a/b",
                endpoints=[],
                version=3,
                state="starting",
                replicas=2,
                serving=1,
                detail="",
            )
        ],
    )
    assert llmgw("ctl", "models").stdout.split()[6:] == ["chat", "starting", "1/2", "3", "hf:a/b", "-"]


def test_apply_sends_what_the_server_reads_and_keeps_progress_off_stdout(api, llmgw):
    api.on_action("POST /apply", [change("created")], operations=["model/chat"])
    api.on("GET /operations/model%2Fchat", operation("running", "loading"), operation("done", "serving"))
    result = llmgw("ctl", "apply", "-f", "-", "--json", stdin=MODELS)
    [profile] = views.ApplyRequest.model_validate(api.bodies[0]).models[0].profiles
    assert (profile.memory, profile.args) == (2**30, ["--temp", "0.70"])
    assert (result.returncode, json.loads(result.stdout)[0]["action"]) == (0, "created")
    assert result.stderr == "model/chat: loading\nmodel/chat: done: serving\n"


def test_a_dry_run_follows_nothing(api, llmgw):
    api.on_action("POST /dry-run/apply", [change("updated")], "chat: would be updated", moves=[])
    result = llmgw("ctl", "apply", "-f", "-", "--dry-run", stdin=MODELS)
    assert (result.returncode, result.stdout) == (0, "chat: would be updated\nNothing would move.\n")


def test_a_bad_file_is_never_sent(api, llmgw, tmp_path):
    (tmp_path / "models.yaml").write_text(MODELS + "  replica: 2\n")
    for path, words in (
        (tmp_path / "models.yaml", "line 5"),
        (tmp_path, "directory"),
        (tmp_path / "x", "not exist"),
    ):
        result = llmgw("ctl", "apply", "-f", path)
        assert (result.returncode, api.bodies) == (2, [])
        assert words in result.stderr


def test_a_failed_operation_is_exit_1_with_its_step_said_once(api, llmgw):
    api.on_action("POST /scale", change("scaled"), operations=["model/chat"])
    api.on("GET /operations/model%2Fchat", operation("failed", "no node has room"))
    result = llmgw("ctl", "scale", "chat", "9")
    assert (result.returncode, result.stderr.count("no node has room")) == (1, 1)
    assert api.bodies == [{"model": "chat", "replicas": 9}]


def test_a_name_stays_one_word_in_a_path_and_in_a_command(api, llmgw):
    api.on_action(
        "DELETE /models/a%2Fb%20%3F%24x", change("deleted", "a/b ?$x"), operations=["model/a/b ?$x"]
    )
    result = llmgw("ctl", "delete", "a/b ?$x", "--no-wait")
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "`llmgw ctl operations 'model/a/b ?$x'`" in result.stderr


def test_an_operation_can_be_listed_or_shown_once(api, llmgw):
    view = operation("running", "waiting", parts=[operation("running", "loading", id="replica/1")])
    api.on("GET /operations", [view])
    api.on("GET /operations/model%2Fchat", view)
    assert llmgw("ctl", "operations").stdout.splitlines()[1].startswith("model/chat  running")
    assert (
        llmgw("ctl", "operations", "model/chat", "--no-wait").stdout.splitlines()[2].startswith("> replica/1")
    )


def test_a_new_key_is_alone_on_stdout_and_can_be_revoked(llmgw, served):
    assert re.fullmatch(r"sk-llmgw-\S+\n", llmgw("ctl", "keys", "create", "app", env=served).stdout)
    assert llmgw("ctl", "keys", "revoke", "app", env=served).stdout == "The key app is revoked.\n"
    assert "revoked" in llmgw("ctl", "keys", "list", env=served).stdout


def test_the_sign_in_link_is_alone_on_stdout(api, llmgw):
    api.on_action("POST /sign-in-links", views.SignInLink(path="/sign-in/abc", expires_at=time.time() + 600))
    assert llmgw("ctl", "dashboard").stdout == f"http://{api.address}/sign-in/abc\n"


def test_a_log_that_cannot_be_read_does_not_hide_the_others(api, llmgw):
    api.on("POST /logs", [log("a", "one\n\x1b[31mtwo"), log("b", "", error="unreachable")])
    result = llmgw("ctl", "logs", "chat")
    assert (result.returncode, result.stdout, result.stderr) == (
        1,
        "a | one\na | two\n",
        "llmgw: b: unreachable\n",
    )


def test_following_logs_joins_split_lines_and_keeps_its_place_through_faults(api, start):
    api.on(
        "POST /logs",
        [log("a", "hal", 3), log("b", "other\n", 6)],
        None,
        [log("a", "", 0, "unreachable")],
        [log("a", "f\n", 5)],
        [log("a", "", 5)],
    )
    process = start("ctl", "logs", "chat", "-f")
    assert [process.stdout.readline() for _ in range(2)] == ["b | other\n", "a | half\n"]
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert api.bodies[3]["offsets"] == {"a": 3, "b": 6}
