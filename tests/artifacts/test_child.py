import certifi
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
from llmgw.artifacts import cache, child
from llmgw.util import errors

def fail(request, _):
    raise (vars(cache) | vars(errors))[request["kind"]]("why")

child.serve(fail)
"""


@pytest.mark.parametrize(("raised", "seen"), [("WrongDigest", Unavailable), ("Forbidden", Refused)])
def test_a_childs_error_keeps_whether_it_is_worth_another_try(monkeypatch, tmp_path, raised, seen):
    (tmp_path / "fails.py").write_text(FAILS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(seen, match=r"^why$"):
        child.run("fails", {"kind": raised}, "asking", lambda _: None)
