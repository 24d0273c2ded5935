import os
import pty

import pytest

from llmgw.proto.restore import Difference, RestoreView

NEWER = Difference(node="n1", kind="replica", what="replica x is newer than the backup", then="it is stopped")
WAITING = RestoreView(waiting=True, paused=True, taken_at=0, differences=[NEWER], unheard=["n2"], digest="d")


@pytest.mark.parametrize(("answer", "status", "sent"), [("\n", 1, []), ("y\n", 0, [{"digest": "d"}])])
def test_on_a_terminal_the_differences_are_shown_and_only_a_yes_confirms(api, start, answer, status, sent):
    api.on("GET /restore", WAITING, RestoreView())
    api.on_action("POST /restore/confirm", WAITING)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, answer.encode())
    process = start("server", "confirm-restore", stdin=terminal)
    out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert (process.returncode, api.bodies) == (status, sent), err
    assert "it is stopped" in out
    assert "not heard from" in out
    assert "are valid again" in err


@pytest.mark.parametrize(
    ("flags", "status", "sent"), [((), 1, []), (("--json",), 1, []), (("--yes",), 0, [{"digest": "d"}])]
)
def test_with_no_terminal_only_the_flag_confirms(api, llmgw, flags, status, sent):
    api.on("GET /restore", WAITING, RestoreView())
    api.on_action("POST /restore/confirm", WAITING)
    done = llmgw("server", "confirm-restore", *flags, stdin="y\n")
    assert (done.returncode, api.bodies) == (status, sent), done.stderr
    assert ("--yes" in done.stderr) == bool(status)
