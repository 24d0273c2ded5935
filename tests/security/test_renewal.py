"""Certificates that are issued, or judged, by a wrong clock."""

import time
from unittest.mock import patch

import pytest
from cryptography import x509

from llmgw.clients.renewal import is_better
from llmgw.security import keys
from llmgw.security.authority import Authority
from llmgw.security.identity import Identity, Role
from llmgw.server.state import renew_own

DAY = 86400.0
NODE = Identity(Role.NODE, "n1")
KEY = keys.load_key(keys.new_key()).public_key()


def wrong_by(seconds):
    return patch("time.time", lambda real=time.time: real() + seconds)


def is_valid(pem):
    certificate = x509.load_pem_x509_certificate(pem.encode())
    return (
        certificate.not_valid_before_utc.timestamp()
        < time.time()
        < certificate.not_valid_after_utc.timestamp()
    )


@pytest.mark.parametrize(
    "off", [20 * DAY, 730 * DAY, -730 * DAY, 1000 - time.time()], ids=["20d", "2y", "-2y", "1970"]
)
def test_an_authority_and_a_renewal_certificate_work_whatever_clock_made_them(tmp_path, off):
    with wrong_by(off):
        issued = Authority(tmp_path).issue(NODE, KEY, 30 * DAY)
    assert is_valid(issued.authority) and is_valid(issued.renewal)
    assert is_valid(issued.certificate) == (off > 0)
    assert keys.Holder.of(issued.certificate.encode()).is_due(time.time())


@pytest.mark.parametrize(
    ("held", "server", "own", "taken"),
    [
        (-1, 0, 0, False),
        (-16, 0, 0, True),
        (-1, 730, 0, True),
        (730, 0, 0, True),
        (730, 730, 0, False),
        (-16, -730, 0, False),
        (-730, 0, 0, True),
        (-1, 0, 20, False),
        (-16, 0, -730, True),
    ],
)
def test_which_certificate_a_holder_takes(tmp_path, held, server, own, taken):
    """In days from now: when the one that it holds was issued, and what the two clocks say."""

    def issued(days):
        with wrong_by(days * DAY):
            return keys.Holder.of(Authority(tmp_path).issue(NODE, KEY, 30 * DAY).certificate.encode())

    assert is_better(issued(server), issued(held), time.time() + own * DAY) == taken


def test_the_server_replaces_a_certificate_that_the_last_release_dated_in_the_future(state):
    own = state.credentials
    key = keys.load_key(own.key.read_bytes()).public_key()
    with wrong_by(20 * DAY):
        own.save(state.authority.issue(Identity(Role.SERVER, "s"), key, 30 * DAY, time.time() - 3600))
    assert not is_valid(own.certificate.read_text())
    renew_own(state)
    assert is_valid(own.certificate.read_text())


def test_a_holder_of_the_last_release_gets_the_start_date_that_it_renews_by(state, db):
    certificate = x509.load_pem_x509_certificate(
        state.certify(db, NODE, KEY, dated=True).certificate.encode()
    )
    assert certificate.not_valid_before_utc.timestamp() == pytest.approx(time.time() - 3600, abs=60)
