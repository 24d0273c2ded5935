import pytest
from pydantic import ValidationError

from llmgw.control.access import accounts
from llmgw.proto.accounts import UIDS, Account, AccountChange, NewAccount
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.store import accounts as stored
from llmgw.store import operations, slurm
from llmgw.util.errors import BadInput, NotFound, Refused

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


def add(db, login, **fields):
    return accounts.add(db, "me", NewAccount(login=login, **fields))


def test_a_uid_stays_with_its_login_and_nothing_else_of_a_removed_account_does(db):
    first = add(db, "ana", role="admin", ssh_keys=[KEY])
    accounts.remove(db, "me", "ana")
    assert add(db, "ben").uid == first.uid + 1 == 70001
    assert [each.login for each in stored.current(db)] == ["ben"]
    assert [(u.login, u.locked, u.ssh_keys) for u in stored.unix_users(db)] == [
        ("ana", True, []),
        ("ben", False, []),
    ]
    again = add(db, "ana")
    assert (again.uid, again.role, again.ssh_keys) == (first.uid, "user", [])
    assert not stored.unix_users(db)[0].locked


@pytest.mark.parametrize("users_by_then", ["llmgw", "site"])
def test_a_home_goes_back_only_to_the_same_person(db, users_by_then):
    slurm.configure(db, "me", controller="head", users="llmgw")
    first = add(db, "ana")
    accounts.remove(db, "me", "ana")
    slurm.configure(db, "me", users=users_by_then)
    with pytest.raises(Refused, match="choose another login, or add --same-person"):
        add(db, "ana")
    assert add(db, "ana", same_person=True).uid == first.uid


def test_a_change_keeps_what_it_does_not_name_and_each_wakes_slurm(db):
    operations.request(db, SLURM_CLUSTER)
    add(db, "ana", name="山田\u3000花子", email="a@example.org", ssh_keys=[f"{KEY}\tme\r\n", KEY])
    accounts.change(db, "me", "ana", AccountChange(role="viewer", email=""))
    (found,) = stored.current(db)
    assert (found.name, found.email, found.role, found.ssh_keys) == (
        "山田\u3000花子",
        "",
        "viewer",
        [f"{KEY} me"],
    )
    accounts.remove(db, "me", "ana")
    assert operations.get(db, SLURM_CLUSTER.id).generation == 4


def test_mistakes_are_refused_and_change_nothing(db):
    before = add(db, "anna", ssh_keys=[KEY])
    with pytest.raises(Refused, match="accounts set anna"):
        add(db, "anna")
    with pytest.raises(NotFound, match="did you mean anna"):
        accounts.remove(db, "me", "ana")
    with pytest.raises(BadInput, match="nothing to change"):
        accounts.change(db, "me", "anna", AccountChange())
    with pytest.raises(BadInput, match="options"):
        accounts.change(db, "me", "anna", AccountChange(name="A", ssh_keys=[f"no-pty {KEY}"]))
    assert stored.every(db) == [before]
    stored.put(db, Account(login="last", uid=UIDS[-1], created_at=0))
    with pytest.raises(Refused, match="have been given out"):
        add(db, "ben")


@pytest.mark.parametrize(
    "fields",
    [
        {"login": login}
        for login in ("root", "slurm", "llmgw-x", "systemd-x", "Ana", "1", "a:b", "a\n", "a" * 33)
    ]
    + [{"name": "a\nroot::0:0"}, {"email": "ana"}, {"role": "boss"}],
)
def test_a_bad_field_is_refused(fields):
    with pytest.raises(ValidationError) as refusal:
        NewAccount(**{"login": "ana", **fields})
    assert refusal.value.errors()[0]["loc"] == tuple(fields)
