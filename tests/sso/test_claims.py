"""Reading the settings and the claims, with no issuer."""

from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.config.sso import SsoSettings
from llmgw.control.sso import claims
from llmgw.proto.accounts import check_login
from llmgw.server import units
from llmgw.util.errors import BadInput

LEAST = {"issuer": "https://id.example.org", "client_id": "llmgw", "client_secret": "hush-hush"}


def parsed(**changes):
    text = yamlfile.dump({"sso": LEAST | changes}).encode()
    return yamlfile.parse(text, ServerConfig, name="server.yaml").sso


def test_an_issuer_may_be_pasted_with_its_slash_or_its_discovery_path():
    for end in ("/", "/.well-known/openid-configuration"):
        assert (
            parsed(issuer=f"https://id.example.org/realms/a{end}").issuer == "https://id.example.org/realms/a"
        )


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"issuer": "http://id.example.org"}, "write https://"),
        ({"issuer": "http://127.0.0.1@id.example.org"}, "the issuer's URL"),
        ({"issuer": "id.example.org"}, "the issuer's URL"),
        ({"issuer": "https://accounts.google.com/"}, "anyone can get an account"),
        ({"roles": {"staff": "root"}}, "must be"),
        ({"groups_claim": None, "allowed_groups": ["staff"]}, "need a `groups_claim`"),
        ({"allowed_groups": []}, "at least 1"),
        ({"check_every": "2d"}, "`grace` must be at least"),
        ({"remind": "mailtos://me:hush-hush@mail.example.org"}, "{email}"),
        ({"client_secret": ["hush-hush"]}, "client_secret must be text"),
    ],
)
def test_a_bad_setting_is_explained_without_a_secret(changes, said):
    with pytest.raises(BadInput) as refusal:
        parsed(**changes)
    assert said in str(refusal.value) and "hush" not in str(refusal.value)


def test_a_new_client_secret_changes_the_servers_unit_so_that_init_restarts_it(tmp_path):
    old, new = (
        units.services(tmp_path / "server.yaml", ServerConfig(sso=parsed(client_secret=secret)))[0]
        for secret in ("hush-old", "hush-new")
    )
    assert old != new and "hush" not in repr(new)


@pytest.mark.parametrize(
    ("path", "said", "groups"),
    [
        ("groups", {"groups": ["/physics", "a/b", 7, None, {}]}, {"physics", "a/b", "7"}),
        ("groups", {"groups": "Domain Users, hpc-admins"}, {"Domain Users, hpc-admins"}),
        ("groups", {"groups": []}, set()),
        ("groups", {}, None),
        ("https://example.org/groups", {"https://example.org/groups": ["a"]}, {"a"}),
        ("resource_access.llm.gw.roles", {"resource_access": {"llm.gw": {"roles": ["a"]}}}, {"a"}),
        ("roles", {"roles": {"a": {"1": "example.org"}}}, {"a"}),
    ],
)
def test_groups_are_read_as_issuers_write_them(path, said, groups):
    assert claims.groups_in(said, SsoSettings(**LEAST, groups_claim=path)) == groups


def test_the_highest_role_counts_and_a_renamed_group_is_had_only_by_its_new_name():
    sso = parsed(roles={"/ops": "operator", "all": "viewer"}, groups={"/faculty/phys": "physics"})
    assert claims.role_of(frozenset({"all", "ops"}), sso) == "operator"
    assert claims.own_groups(frozenset({"faculty/phys", "bio"}), sso) == {"physics", "bio"}
    assert claims.own_groups(frozenset({"physics"}), sso) == set()


@pytest.mark.parametrize(
    ("said", "logins"),
    [
        ({"preferred_username": "Ana.N@example.org"}, ["ana.n", "ana.n2"]),
        ({"preferred_username": "CAMPUS\\Jürgen Weiß"}, ["jurgen-weiss", "jurgen-weiss2"]),
        ({"preferred_username": "李", "email": "1234@example.org"}, ["u1234", "u1234-2"]),
        ({"preferred_username": "root"}, ["root2", "root3"]),
        ({"preferred_username": "admin"}, ["admin2", "admin3"]),
        ({"preferred_username": "systemd-network"}, ["usystemd-network", "usystemd-network2"]),
        ({"preferred_username": 7}, ["user", "user2"]),
    ],
)
def test_a_login_is_made_from_what_the_issuer_calls_a_person(said, logins):
    assert list(islice(claims.logins(said), 2)) == logins


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(max_size=60))
def test_any_name_gives_a_valid_login(name):
    assert check_login(next(claims.logins({"name": name})))


def test_a_name_or_an_address_that_no_account_can_hold_is_left_out():
    assert claims.profile({"name": "a\nb", "email": "a@example.org"}) == {"email": "a@example.org"}
    assert claims.profile({"name": "Ana", "email": ["a@example.org"]}) == {"name": "Ana"}
