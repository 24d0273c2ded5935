import certifi
import pytest

from llmgw.artifacts import child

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
