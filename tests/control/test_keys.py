import time

import pytest
from sqlalchemy import select

from llmgw.control.access import accounts, keys, playground
from llmgw.control.models import routes
from llmgw.proto.accounts import Caller, NewAccount
from llmgw.proto.keys import Allowance, KeyRequest
from llmgw.security.tokens import digest
from llmgw.store import keys as stored
from llmgw.store import routes as revisions
from llmgw.store.tables.events import events
from llmgw.util.errors import Forbidden, NotFound, Refused
from tests.support.stored import add_model


@pytest.fixture(autouse=True)
def people(db):
    for login in ("ann", "bob"):
        accounts.add(db, "admin", NewAccount(login=login))


@pytest.fixture
def later(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


def chat_key(db, caller):
    add_model(db, "m")
    return playground.new_key(db, caller.login, playground.key_request(db, caller, "m"))


def make(db, by="admin", name="app", **request):
    return keys.create(db, by, KeyRequest(name=name, **request), admin=by == "admin").key


def allow(db, account="ann", **limits):
    keys.allow(db, "admin", Allowance(account=account, **limits))


def routed(db, key):
    return next((entry for entry in routes.table(db).keys if entry.sha256 == digest(key)), None)


def test_a_keys_limits_reach_the_gateways_and_the_audit_but_the_key_does_not(db):
    key = make(db, account="ann", models=["m"], rpm=60, tpm=9000, concurrent=2, expires="1h")
    entry = routed(db, key)
    assert (entry.models, entry.rpm, entry.tpm, entry.concurrent) == (["m"], 60, 9000, 2)
    assert entry.expires_at == stored.every(db)[0].created_at + 3600
    told = db.scalars(select(events.c.what)).all()
    assert told[-1].startswith("created key app of ann: models m; rpm 60; tpm 9000; concurrent 2; expires")
    assert key not in routes.table(db).model_dump_json() + str(told) + str(stored.every(db))


def test_a_model_that_does_not_exist_is_pointed_out_and_not_refused(db):
    add_model(db, "chat", aliases=["gpt"])
    made = keys.create(db, "admin", KeyRequest(name="k", models=["gpt", "chta"]), admin=True)
    assert made.notes == ["There is no model 'chta' yet (did you mean chat?)."]


def test_a_key_needs_an_account_that_exists(db):
    with pytest.raises(NotFound, match="did you mean ann"):
        make(db, account="anne")


def test_names_are_unique_in_an_account_and_a_shared_one_needs_the_account_to_be_revoked(db):
    anns, bobs = make(db, account="ann"), make(db, account="bob")
    with pytest.raises(Refused, match="exists"):
        make(db, account="ann")
    with pytest.raises(Refused, match=r"ann, bob.*--account"):
        keys.revoke(db, "admin", "app", admin=True)
    before = revisions.revision(db)
    assert keys.revoke(db, "admin", "app", "bob", admin=True).state == "revoked"
    assert revisions.revision(db) > before
    assert routed(db, anns)
    assert not routed(db, bobs)


def test_an_expired_key_frees_its_name_and_leaves_the_table_after_a_week(db, later):
    first, second = make(db, expires="1h"), make(db, name="other", expires="1h")
    later(3601)
    make(db)
    assert [key.state for key in stored.every(db)] == ["revoked", "expired", "active"]
    assert (bool(routed(db, first)), bool(routed(db, second))) == (False, True)
    later(8 * 86400)
    assert not routed(db, second)


def test_removing_an_account_ends_its_keys_and_its_allowance_for_good(db):
    allow(db)
    gone = [make(db, account="ann"), make(db, "ann", "own"), chat_key(db, Caller("ann", "user"))]
    kept = make(db, account="bob")
    accounts.remove(db, "admin", "ann")
    accounts.add(db, "admin", NewAccount(login="ann"))
    assert [routed(db, key) for key in gone] == [None] * 3
    assert routed(db, kept)
    assert stored.allowance_of(db, "ann") is None


def test_without_an_allowance_only_an_admin_makes_keys(db):
    allow(db, "bob")
    with pytest.raises(Forbidden, match="llmgw ctl keys allow ann"):
        make(db, "ann")


def test_what_a_user_leaves_open_is_as_high_as_allowed_and_no_higher(db):
    allow(db, models=["a", "b"], rpm=10, tpm=100, concurrent=2, expires="1d")
    entry = routed(db, make(db, "ann", rpm=5))
    assert (entry.models, entry.rpm, entry.tpm, entry.concurrent) == (["a", "b"], 5, 100, 2)
    assert entry.expires_at == stored.every(db)[0].created_at + 86400
    too_much = {
        "models": ["a", "c"],
        "rpm": 11,
        "tpm": 101,
        "concurrent": 3,
        "expires": "25h",
        "account": "bob",
    }
    for field, value in too_much.items():
        with pytest.raises(Forbidden):
            make(db, "ann", "more", **{field: value})
    assert len(stored.every(db)) == 1


def test_swapping_keys_gets_a_user_no_fresh_minute(db, later):
    allow(db, keys=1, rpm=10)
    make(db, "ann")
    keys.revoke(db, "ann", "app", admin=False)
    with pytest.raises(Forbidden, match="may have 1 keys"):
        make(db, "ann")
    later(61)
    assert routed(db, make(db, "ann"))


def test_a_lower_allowance_cuts_the_keys_that_its_accounts_made_and_no_others(db):
    allow(db, "*", rpm=100)
    allow(db, "bob", rpm=100)
    own, modest = make(db, "ann", models=["a", "b"]), make(db, "ann", "modest", models=["c"], rpm=3)
    granted, bobs = make(db, name="granted", account="ann"), make(db, "bob")
    add_model(db, "b")
    allow(db, "*", rpm=10, models=["b"])
    found = [(entry.rpm, entry.models) for key in (own, modest, granted, bobs) if (entry := routed(db, key))]
    assert found == [(10, ["b"]), (3, []), (None, None), (100, None)]


def test_a_user_cannot_revoke_anothers_key_or_learn_its_name(db):
    key = make(db, name="secret-project", account="bob")
    for name in ("secret-project", "secret-projects"):
        with pytest.raises(NotFound) as refusal:
            keys.revoke(db, "ann", name, admin=False)
        assert "did you mean" not in str(refusal.value)
    with pytest.raises(Forbidden):
        keys.revoke(db, "ann", "secret-project", "bob", admin=False)
    assert routed(db, key)


def test_a_playground_key_is_for_one_model_unlisted_and_soon_gone(db, later):
    key = chat_key(db, Caller("admin", "admin"))
    assert routed(db, key).models == ["m"]
    assert stored.every(db) == []
    later(playground.LIFE + 1)
    assert not routed(db, key)
