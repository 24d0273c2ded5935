import pytest
from pydantic import ValidationError

from llmgw.control.access import accounts
from llmgw.proto.accounts import UIDS, AccountChange, NewAccount, UidRange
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


def test_uids_come_from_the_range_and_go_round_those_that_were_chosen(db):
    assert [add(db, "ana", uid=2001).uid, add(db, "ben").uid] == [2001, UIDS[0]]
    assert accounts.set_uid_range(db, "me", UidRange(first=2000, last=2002)) == 2002
    assert [add(db, login).uid for login in ("cy", "di")] == [2002, 2000]
    accounts.remove(db, "me", "di")
    with pytest.raises(Refused, match="2000 to 2002 have been given out"):
        add(db, "eve")
    with pytest.raises(Refused, match="have been given out"):
        accounts.set_uid_range(db, "me", UidRange(first=2000, last=2001))


def test_a_uid_never_passes_to_another_and_is_fixed_once_it_may_own_files(db):
    add(db, "ana", uid=2001)
    with pytest.raises(Refused, match="belongs to the account ana"):
        add(db, "ben", uid=2001)
    accounts.remove(db, "me", "ana")
    with pytest.raises(Refused, match="belongs to the removed account ana"):
        add(db, "ben", uid=2001)
    assert add(db, "ana", uid=2002, same_person=True).uid == 2002
    slurm.configure(db, users="llmgw")
    accounts.remove(db, "me", "ana")
    with pytest.raises(Refused, match="files of ana belong to the uid 2002"):
        add(db, "ana", uid=2003, same_person=True)


@pytest.mark.parametrize(
    ("first", "last", "why"),
    [(999, 2000, "root"), (50_000, 80_000, "nobody"), (10**6, 2**31, "negative"), (3000, 2000, "lower")],
)
def test_an_unsafe_range_is_refused(first, last, why):
    with pytest.raises(ValidationError, match=why):
        UidRange(first=first, last=last)


@pytest.mark.parametrize(
    "fields",
    [
        {"login": login}
        for login in ("root", "slurm", "llmgw-x", "systemd-x", "Ana", "1", "a:b", "a\n", "a" * 33)
    ]
    + [{"name": "a\nroot::0:0"}, {"email": "ana"}, {"role": "boss"}]
    + [{"uid": uid} for uid in (-1, 0, 999, 64030, 65534, 69999, 2**31, 2**32 - 1)],
)
def test_a_bad_field_is_refused(fields):
    with pytest.raises(ValidationError) as refusal:
        NewAccount(**{"login": "ana", **fields})
    assert refusal.value.errors()[0]["loc"] == tuple(fields)
