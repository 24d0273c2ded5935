import certifi
import psutil
import pytest

from llmgw.artifacts import child
from llmgw.util.errors import Refused, Unavailable

SAYS_ITS_STORE = """
import os
from llmgw.artifacts import child
child.serve(lambda *_: os.environ.get("SSL_CERT_FILE"))
"""


@pytest.mark.parametrize(
    ("stores", "named", "trusted"),
    [((), None, certifi.where()), ((), "/site.pem", "/site.pem"), (("passwd",), None, None)],
    ids=["no store", "one that is named", "the machine's"],
)
def test_mozillas_list_is_only_for_a_machine_with_no_ca_store(monkeypatch, tmp_path, stores, named, trusted):
    (tmp_path / "says.py").write_text(SAYS_ITS_STORE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(child, "CA_STORES", stores)
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    if named:
        monkeypatch.setenv("SSL_CERT_FILE", named)
    assert child.run("says", {}, "asking", lambda _: None) == trusted


FAILS = """
from llmgw.artifacts import child, transfer
from llmgw.util import errors

def fail(request, _):
    raise (vars(transfer) | vars(errors))[request["kind"]]("why")

child.serve(fail)
"""


@pytest.mark.parametrize(("raised", "seen"), [("WrongDigest", Unavailable), ("Forbidden", Refused)])
def test_a_childs_error_keeps_whether_it_is_worth_another_try(monkeypatch, tmp_path, raised, seen):
    (tmp_path / "fails.py").write_text(FAILS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(seen, match=r"^why$"):
        child.run("fails", {"kind": raised}, "asking", lambda _: None)


KILLED_IN_MID_LINE = """
import os
os.write(1, b'{"what": "working", "done": 1}\\n{"resu')
os.kill(os.getpid(), 9)
"""


def test_a_child_that_is_killed_in_mid_line_is_worth_another_try(monkeypatch, tmp_path):
    (tmp_path / "killed.py").write_text(KILLED_IN_MID_LINE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    seen = []
    with pytest.raises(Unavailable, match="asking was ended by signal 9"):
        child.run("killed", {}, "asking", seen.append)
    assert seen[-1].done == 1


FALLS_SILENT = """
import os, signal
from llmgw.artifacts import child
from llmgw.proto.files import Transfer

def hang(_, tell):
    tell(Transfer(what="working", done=os.getpid()))
    signal.pause()

child.serve(hang)
"""


def test_a_silent_child_is_ended_when_a_later_heartbeat_raises(monkeypatch, tmp_path):
    (tmp_path / "silent.py").write_text(FALLS_SILENT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    pids = []

    def cancel_at_the_second_beat(transfer):
        if transfer.done:
            pids.append(transfer.done)
        if len(pids) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        child.run("silent", {}, "asking", cancel_at_the_second_beat)
    assert not psutil.pid_exists(pids[0])
