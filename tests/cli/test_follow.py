import os
import pty
import signal
from contextlib import suppress

import pytest

from llmgw.cli import follow
from llmgw.cli.client import Admin
from llmgw.util.errors import Unavailable
from tests.cli.views import operation

GET = "GET /operations/model%2Fchat"


def fetching(mebibytes):
    transfer = {"what": "[red]weights", "done": mebibytes * 2**20, "total": 100 * 2**20}
    part = operation("running", "fetching [/bold]", id="replica/1", transfer=transfer)
    return operation("running", "starting", parts=[part])


@pytest.fixture
def admin(api, monkeypatch):
    monkeypatch.setattr(follow, "POLL", 0)
    return Admin(api.address, api.token)


def test_plain_lines_do_not_repeat_and_outlast_a_restart(api, admin, capsys):
    api.on(
        GET,
        fetching(1),
        fetching(2),
        None,
        (503, {"error": "starting"}),
        fetching(50),
        operation("failed", "why"),
    )
    [last] = follow.follow(admin, ["model/chat"], plain=True)
    assert (last["state"], last["step"]) == ("failed", "why")
    assert capsys.readouterr().err.splitlines() == [
        "model/chat: starting",
        "  replica/1: fetching [/bold]",
        "  replica/1: [red]weights 1 MiB of 100 MiB (1%)",
        f"waiting for the server at http://{api.address} to come back",
        "  replica/1: [red]weights 50 MiB of 100 MiB (50%)",
        "model/chat: failed",
    ]


def test_every_operation_is_waited_for(api, admin):
    api.on("GET /operations/a", operation("running", "", id="a"), operation("done", "", id="a"))
    api.on("GET /operations/b", operation("failed", "", id="b"))
    assert [view["state"] for view in follow.follow(admin, ["a", "b"], plain=True)] == ["done", "failed"]


def test_a_server_that_stays_away_ends_the_wait(api, admin, monkeypatch):
    monkeypatch.setattr(follow, "PATIENCE", 0.01)
    api.on(GET, None)
    with pytest.raises(Unavailable, match="re-attach with `llmgw ctl operations model/chat`"):
        follow.follow(admin, ["model/chat"], plain=True)


def test_ctrl_c_says_how_to_attach_to_the_same_server(api, start):
    api.on(GET, operation("running", "loading"))
    process = start("ctl", "--admin", api.address, "operations", "model/chat")
    assert process.stderr.readline() == "model/chat: loading\n"
    process.send_signal(signal.SIGINT)
    command = f"llmgw ctl operations model/chat --admin {api.address}"
    assert (process.wait(), process.stderr.read()) == (130, f"The work goes on. Re-attach with `{command}`\n")


def test_a_terminal_gets_bars_with_markup_left_as_text(api, start):
    api.on(GET, fetching(50))
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    process = start("ctl", "operations", "model/chat", stderr=theirs, env=env)
    os.close(theirs)
    screen = b""
    with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while chunk := terminal.read(4096):
            screen += chunk
            if b"(50%)" in screen:
                api.on(GET, operation("done", "serving"))
    assert process.wait() == 0
    for words in ("━━━", "fetching [/bold]", "50 MiB of 100 MiB (50%) [red]weights", "done: serving"):
        assert words in screen.decode()
