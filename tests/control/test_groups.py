"""Groups, their members, and what becomes of keys when either changes."""

import pytest
from pydantic import ValidationError

from llmgw.control.access import accounts, groups, keys
from llmgw.proto.accounts import NewAccount
from llmgw.proto.groups import Budget, Group
from llmgw.proto.keys import KeyRequest
from llmgw.store import accounts as stored_accounts
from llmgw.store import keys as stored_keys
from llmgw.store import routes


@pytest.fixture
def lab(db):
    """Ann is in `lab`, and has a key. The group `other` has no member."""
    accounts.add(db, "admin", NewAccount(login="ann"))
    groups.put(db, "admin", Group(name="lab", models=["a", "b"], budget="1M/day"))
    groups.put(db, "admin", Group(name="other", models=["c"]))
    groups.set_memberships(db, "admin", "ann", ["lab"])
    make(db, "k", account="ann")


def make(db, name, **fields):
    return keys.create(db, "admin", KeyRequest(name=name, **fields), admin=True)


def charged(db):
    return {key.name: (key.group, key.state) for key in stored_keys.every(db)}


def told(db, change, *arguments):
    """The models of each key that gateways hear of after the change, which a whole table must agree with."""
    before = routes.revisions(db).keys
    change(db, "admin", *arguments)
    heard = {key.name: key.models for key in stored_keys.changed_after(db, before).values()}
    assert heard.items() <= {key.name: key.models for key in stored_keys.valid(db)}.items()
    return heard


@pytest.mark.parametrize(
    ("text", "tokens", "written"),
    [
        ("500M/month", 500_000_000, "500M/month"),
        (" 1.5 b / Month ", 1_500_000_000, "1.5B/month"),
        ("2G per day", 2_000_000_000, "2B/day"),
        ("200000 tokens a day", 200_000, "200k/day"),
        ("1234567/day", 1_234_567, "1234567/day"),
        ("0/day", 0, "0/day"),
    ],
)
def test_a_budget_is_read_and_written_as_text(text, tokens, written):
    group = Group(name="g", budget=text)
    assert (group.budget.tokens, group.model_dump()["budget"]) == (tokens, written)
    assert Group.model_validate_json(group.model_dump_json()) == group


@pytest.mark.parametrize(
    "text", ["500M", 500, "5M/week", "-1/day", "500.000/day", "1,5M/day", "9999T/day", ""]
)
def test_what_is_no_budget_is_refused_with_the_way_to_write_one(text):
    with pytest.raises(ValidationError, match=r"such as|at most"):
        Budget.parse(text)


def test_a_groups_models_bound_its_keys_and_follow_it_both_ways(db, lab):
    make(db, "narrow", account="ann", models=["b"])
    make(db, "free")
    assert told(db, groups.put, Group(name="lab", models=["a"])) == {"k": ["a"], "narrow": []}
    assert told(db, groups.put, Group(name="lab")) == {"k": None, "narrow": ["b"]}
    assert told(db, groups.put, Group(name="lab")) == {}


def test_keys_follow_their_account_and_are_blocked_while_it_has_no_group(db, lab):
    assert told(db, groups.set_memberships, "ann", ["other"]) == {"k": ["c"]}
    assert told(db, groups.set_memberships, "ann", ["other", "lab"]) == {"k": ["c"]}
    assert told(db, groups.set_memberships, "ann", []) == {"k": []}
    assert charged(db) == {"k": ("other", "blocked")}
    assert told(db, groups.set_memberships, "ann", ["lab"]) == {"k": ["a", "b"]}
    assert charged(db) == {"k": ("lab", "active")}


def test_removing_a_group_frees_no_key(db, lab):
    groups.set_memberships(db, "admin", "ann", ["lab", "other"])
    make(db, "service", group="lab")
    assert told(db, groups.remove, "lab") == {"k": ["c"], "service": []}
    assert told(db, groups.remove, "other") == {"k": []}
    assert told(db, groups.put, Group(name="lab")) == {"service": None}
    assert charged(db) == {"k": ("other", "blocked"), "service": ("lab", "active")}


def test_a_providers_group_counts_once_an_admin_has_added_it(db):
    accounts.add(db, "admin", NewAccount(login="bo"))
    make(db, "old", account="bo")
    assert not groups.set_memberships(db, "sso", "bo", ["/hpc/Lab Mu\u0308ller, B ", "(idle)", "a\nb", ""])
    assert (stored_accounts.get(db, "bo").groups, charged(db)) == ([], {"old": (None, "active")})
    name = "/hpc/Lab Müller, B"
    assert told(db, groups.put, Group(name=name, models=["a"])) == {"old": ["a"]}
    assert (stored_accounts.get(db, "bo").groups, charged(db)) == ([name], {"old": (name, "active")})
