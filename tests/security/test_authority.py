import pytest

from llmgw.security import keys
from llmgw.security.authority import Authority, requested_key
from llmgw.security.identity import Identity, Role
from llmgw.util.errors import BadInput
from tests.support.pki import credentials_for


def test_a_request_for_another_name_is_refused():
    with pytest.raises(BadInput, match="is for 'gpu02', but the node is 'gpu01'"):
        requested_key(keys.signing_request(keys.new_key(), "gpu02"), "gpu01")


def test_the_renewal_certificate_is_for_the_same_key_and_outlives_the_other(tmp_path):
    credentials = credentials_for(Authority(tmp_path / "ca"), tmp_path / "pki", "node", "gpu01", life=100)
    working, renewal = (
        keys.Holder.of(f.read_bytes()) for f in (credentials.certificate, credentials.renewal)
    )
    assert (working.identity, renewal.identity.role) == (Identity(Role.NODE, "gpu01"), Role.RENEWAL)
    assert working.fingerprint == renewal.fingerprint
    assert [working.is_due(working.not_after - left) for left in (51, 49)] == [False, True]
    assert renewal.not_after > working.not_after + 86400 * 365
    assert credentials.key.stat().st_mode & 0o777 == 0o600
