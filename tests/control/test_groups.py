"""Groups, their members, and what becomes of keys when either changes."""

import time

import pytest
from pydantic import ValidationError

from llmgw.control.access import accounts, groups, key_changes, keys, playground
from llmgw.proto.accounts import AccountChange, Caller, NewAccount
from llmgw.proto.groups import Budget, Group
from llmgw.proto.keys import Allowance, KeyChange, KeyRequest
from llmgw.proto.models import ModelSpec
from llmgw.proto.traffic import Batch, KeyUse
from llmgw.security.tokens import digest
from llmgw.store import accounts as stored_accounts
from llmgw.store import keys as stored_keys
from llmgw.store import models as stored_models
from llmgw.store import routes
from llmgw.store.model_names import ModelNames
from llmgw.util.errors import Forbidden, NotFound, Refused
from tests.control.test_large_fleet import statements
from tests.support.stored import add_model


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


def test_a_key_and_its_group_may_name_a_model_in_different_ways(db, lab):
    def set_aliases(db, _, name, *aliases):
        add_model(db, name, aliases=aliases)

    add_model(db, "a", aliases=["default"])
    add_model(db, "c")
    make(db, "by-alias", account="ann", models=["default"])
    make(db, "by-name", account="ann", models=["a"])
    heard = told(db, groups.put, Group(name="lab", models=["default"]))
    assert heard == {"k": ["default"], "by-alias": ["default"], "by-name": ["a"]}
    assert told(db, groups.put, Group(name="lab", models=["a"]))["by-alias"] == ["default"]
    assert told(db, set_aliases, "a", "default") == {}
    assert told(db, set_aliases, "a")["by-alias"] == []
    assert told(db, set_aliases, "c", "default")["by-alias"] == []
    with pytest.raises(Forbidden, match="may use only a"):
        make(db, "escape", account="ann", models=["default"])


def test_a_model_covers_its_adapters_and_not_the_reverse(db):
    spec = ModelSpec(name="m", source="hf:a/b", aliases=["default"], adapters={"sql": "hf:a/c"})
    stored_models.save(db, spec, stored_models.add_version(db, spec, None), "admin")
    names = ModelNames(db)
    assert names.within(["sql"], ["default"]) == names.within(["default"], ["sql"]) == ["sql"]


def test_keys_follow_their_account_and_are_blocked_while_it_has_no_group(db, lab):
    assert told(db, groups.set_memberships, "ann", ["other"]) == {"k": ["c"]}
    assert told(db, groups.set_memberships, "ann", ["other", "lab"]) == {"k": ["c"]}
    assert told(db, groups.set_memberships, "ann", []) == {"k": []}
    assert charged(db) == {"k": ("other", "blocked")}
    assert told(db, groups.set_memberships, "ann", ["lab"]) == {"k": ["a", "b"]}
    assert charged(db) == {"k": ("lab", "active")}


def test_removing_a_group_frees_no_key(db, lab):
    groups.set_memberships(db, "admin", "ann", ["lab", "other"])
    accounts.add(db, "admin", NewAccount(login="ada", role="admin"))
    keys.create(db, "ada", KeyRequest(name="service", group="lab"), admin=True)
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


def own(db, name, **fields):
    keys.create(db, "ann", KeyRequest(name=name, **fields), admin=False)
    return stored_keys.named(db, name, "ann")[0]


def edit(db, by, name, **fields):
    return key_changes.change(db, by, KeyChange(name=name, **fields), admin=by == "admin")


def test_a_group_with_a_budget_lets_its_members_make_keys_and_nothing_else_does(db, lab):
    groups.put(db, "admin", Group(name="all"))
    groups.put(db, "admin", Group(name="rich", budget="1B/day"))
    groups.set_memberships(db, "admin", "ann", ["all", "lab"])
    assert own(db, "first").group == "lab"
    for fields, why in (
        ({"group": "all"}, "which has no budget"),
        ({"models": ["c"]}, "which has no budget"),
        ({"group": "rich"}, "not in a group 'rich'"),
        ({"group": "lab", "models": ["c"]}, "may use only a, b"),
    ):
        with pytest.raises(Forbidden, match=why):
            own(db, "second", **fields)
    keys.allow(db, "admin", Allowance(account="ann", keys=0))
    with pytest.raises(Forbidden, match="not allowed"):
        own(db, "second")
    keys.disallow(db, "admin", "ann")
    assert own(db, "second").group == "lab"
    groups.set_memberships(db, "admin", "ann", ["named-only-by-the-provider"])
    with pytest.raises(Forbidden, match="not allowed"):
        own(db, "third")


def test_a_key_that_only_a_budget_bounds_never_moves_to_a_group_without_one(db, lab):
    own(db, "own")
    assert told(db, groups.set_memberships, "ann", ["other"]) == {"k": ["c"], "own": []}
    with pytest.raises(Forbidden, match="which has no budget"):
        edit(db, "ann", "own", group="other")
    assert told(db, groups.put, Group(name="other", budget="1k/day")) == {"k": None, "own": None}
    groups.put(db, "admin", Group(name="lab"))
    keys.allow(db, "admin", Allowance(account="*"))
    groups.set_memberships(db, "admin", "ann", ["lab"])
    assert charged(db)["own"] == ("lab", "active")


def test_an_owner_changes_a_key_only_within_the_allowance_and_the_group(db, lab):
    keys.allow(db, "admin", Allowance(account="ann", rpm=60, expires="30d"))
    made = own(db, "own", rpm=10, tpm=5, expires="1d")
    changed = edit(db, "ann", "own", budget="5k/day", clear=["rpm", "expires"])
    assert (changed.rpm, changed.tpm, str(changed.budget)) == (60, 5, "5k/day")
    assert changed.expires_at == made.created_at + 30 * 86400
    for name, fields, why in (
        ("own", {"rpm": 61}, "--rpm can be at most 60"),
        ("own", {"expires": "31d"}, "--expires can be at most 30d"),
        ("own", {"models": ["c"]}, "may use only a, b"),
        ("own", {"group": "other"}, "not in a group"),
        ("own", {"clear": ["group"]}, "charges one"),
        ("own", {"account": "bob", "rpm": 1}, "only an admin"),
        ("k", {"rpm": 1}, "only an admin"),
    ):
        with pytest.raises((Forbidden, Refused), match=why):
            edit(db, "ann", name, **fields)
    groups.set_memberships(db, "admin", "ann", [])
    with pytest.raises(Forbidden, match="out of its group"):
        edit(db, "ann", "own", clear=["group"])
    assert edit(db, "admin", "own", clear=["group"], rpm=1).state == "active"
    with pytest.raises(Forbidden, match="only an admin"):
        edit(db, "ann", "own", rpm=2)


def test_a_misspelt_group_is_refused_and_a_removed_account_keeps_none(db, lab):
    with pytest.raises(NotFound, match="did you mean lab"):
        accounts.change(db, "admin", "ann", AccountChange(groups=["Lab"]))
    accounts.change(db, "admin", "ann", AccountChange(budget="1k/day"))
    assert str(accounts.change(db, "admin", "ann", AccountChange(name="Ann")).budget) == "1k/day"
    accounts.remove(db, "admin", "ann")
    again = accounts.add(db, "admin", NewAccount(login="ann"))
    assert (again.groups, again.budget) == ([], None)


def test_the_playground_gives_no_more_than_a_key_would(db, lab):
    add_model(db, "m", aliases=["a"])
    add_model(db, "c")
    keys.allow(db, "admin", Allowance(account="ann", rpm=6))
    for role, rpm in (("user", 6), ("operator", None)):
        wanted = playground.key_request(db, Caller("ann", role), "m")
        assert (wanted.account, wanted.group, wanted.models, wanted.rpm) == ("ann", "lab", ["a"], rpm)
        for model, group in (("c", None), ("c", "other")):
            with pytest.raises(Forbidden):
                playground.key_request(db, Caller("ann", role), model, group)


def test_last_use_costs_one_write_a_minute_and_no_change_at_gateways(db):
    use, now = (
        KeyUse(key=digest(make(db, "k").key), model="m", requests=1, prompt_tokens=1, completion_tokens=1),
        time.time(),
    )
    before, seen = routes.revision(db), []
    for later in (0, 30, 61, -500):
        stored_keys.note_use(db, [Batch(sender="g", number=1, at=now + later, usage=[use])])
        seen.append(stored_keys.every(db)[0].used_at)
    assert (seen, routes.revision(db)) == ([now, now, now + 61, now + 61], before)


def test_changing_a_group_writes_none_of_its_members_keys(db, lab):
    with statements(db) as seen:
        groups.put(db, "admin", Group(name="lab", models=["a"], budget="2M/day"))
    assert seen and not [each for each in seen if "api_keys" in str(each) or "memberships" in str(each)]
