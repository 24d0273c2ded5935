"""The cluster as one file: what `get` prints, and what `apply` makes of it."""

import asyncio
import random
from dataclasses import replace

import pytest
from sqlalchemy import event

from llmgw.artifacts import weights
from llmgw.config.server import ServerConfig
from llmgw.config.sso import SsoSettings
from llmgw.control.access import accounts, keys, new_accounts
from llmgw.control.desired import draft
from llmgw.control.maintenance import facility
from llmgw.control.models import secrets
from llmgw.proto.accounts import TOKEN_HOLDER, Caller, NewAccount
from llmgw.proto.keys import KeyRequest
from llmgw.proto.maintenance import HoldRequest
from llmgw.proto.models import ModelSpec
from llmgw.proto.sso import Identity
from llmgw.server.state import open_state
from llmgw.store import claims, grants, identities, models, slurm
from llmgw.store import keys as stored_keys
from llmgw.util.errors import BadInput, Forbidden, NeedsConsent, Refused
from tests.console import harness
from tests.console.harness import add_nodes
from tests.support.admin import Listener
from tests.support.desired import apply, get, rows
from tests.support.stored import WEIGHTS, reconcile, serve_all
from tests.support.write_guard import forbid_planning_in_writes

SECRET = "hush-9f3a"
SSH_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl ana@laptop"
CHAT = {"name": "chat", "source": WEIGHTS.source, "profiles": [{"gpus": 1}]}
CODER = CHAT | {"name": "coder", "env": {"A": SECRET}, "args": ["--hf-token", SECRET, "--temp", "0.5"]}
FAR = {"name": "far", "endpoints": [f"http://:{SECRET}@127.0.0.1:1/v1"], "api_key": SECRET}
NIGHT = {
    "name": "night",
    "nodes": ["gpu2"],
    "days": "mon",
    "opens": "20:00",
    "closes": "07:00",
    "zone": "UTC",
}
WHOLE = {
    "models": [CHAT, CODER, FAR],
    "labels": {"gpu1": {"llmgw.io/pdu": None, "team": "07"}},
    "power_budgets": {"rack:r1": "20 kW"},
    "slurm": {
        "controller": "gpu1",
        "nodes": ["gpu1", "gpu2"],
        "shared": {"path": "/shared", "server": "gpu1"},
        "uids": {"first": 5000, "last": 5999},
        "auto": {"notice": "5m"},
        "config": "MaxArraySize=50\n",
    },
    "schedules": [NIGHT],
    "groups": [{"name": "lab", "budget": "500M/month"}],
    "accounts": [
        {"login": "ada", "uid": 5000, "role": "admin"},
        {"login": "ana", "uid": 5001, "groups": ["lab"], "ssh_keys": [SSH_KEY]},
    ],
    "allowances": [{"account": "ana", "rpm": 60}],
}
OPERATOR, ADA = Caller("otto", "operator"), Caller("ada", "admin")


@pytest.fixture
def pins(monkeypatch):
    """The sources that have been read."""
    read = []
    monkeypatch.setattr(weights, "pin_model", lambda _, spec, *__: read.append(spec.name) or WEIGHTS)
    return read


def enable_slurm(db, *ids):
    harness.enable_slurm(db, *ids)
    for id in ids:
        slurm.save_report(db, id, slurm.report(db, id).model_copy(update={"key_number": 0}))


@pytest.fixture
def fleet(state, pins):
    with state.store.writing() as db:
        add_nodes(db, 4)
        enable_slurm(db, "gpu1", "gpu2")
    return state


@pytest.fixture
def whole(fleet, pins, monkeypatch):
    with monkeypatch.context() as patch:
        forbid_planning_in_writes(fleet.store, patch)
        apply(fleet, WHOLE)
    pins.clear()
    return fleet


def read(state, query, *arguments):
    with state.store.reading() as db:
        return query(db, *arguments)


def removed(answer):
    return [line[2:] for line in answer.details if line.startswith("- ")]


def random_file(chance):
    def some(*choices):
        return chance.sample(choices, chance.randint(0, len(choices)))

    def maybe(**values):
        return dict(some(*values.items()))

    def text():
        return chance.choice(
            ["no", "07", "null", "a: b #c", "Zoë 😀", "~", "<<", "*x", "'", "1e3", "(unchanged)"]
        )

    def model(name):
        replicas = chance.choice([0, 2, {"min": 1, "max": 3, "down_after": "90.25s"}])
        args = some("--temp 0.5", f"--hf-token {SECRET}")
        more = maybe(replicas=replicas, env={"B": SECRET, "A": "x\ny"}, args=args, priority=3, context=512)
        return chance.choice([CHAT | more, FAR | maybe(slots=2, upstream_model=text())]) | {"name": name}

    members = chance.choice(
        [
            {"nodes": ["gpu1", "gpu2", *some("gpu3", "later")]},
            {"all_nodes": True, "excluded": some("gpu3", "gpu4")},
        ]
    )
    window = chance.choice([{}, {"opens": "0:00", "closes": "24:00", "days": "weekends"}, {"lead": "1h1s"}])
    return {
        "models": [model(name) for name in some("a", "b c", "10")],
        "labels": {id: maybe(team=text(), gone=None) for id in some("gpu1", "gpu10", "later")},
        "power_budgets": {
            f"rack:{name}": chance.choice(["17.35kW", "0W", "1MW"]) for name in some("r1", text())
        },
        "slurm": {"controller": "gpu1", **members}
        | maybe(
            users="llmgw",
            shared={"path": "/shared"},
            auto=maybe(notice="90s", spare_gpus=0),
            uids={"first": 80_000, "last": 90_000},
            config=chance.choice(
                ["MaxArraySize=50\n\n", "  # a: b \r\nMaxArraySize=9", "\n# End\nMaxJobCount=9"]
            ),
        ),
        "schedules": [NIGHT | window | {"name": name} for name in some("night", "1")],
        "groups": [
            {"name": name, **maybe(budget="1.5M/day", models=["a"])} for name in ("lab", "no", *some("x"))
        ],
        "accounts": [
            {"login": login, "uid": 70_000 + ord(login[0]), "groups": some("lab", "no")}
            | maybe(name=text(), role="viewer", budget="9k/month", ssh_keys=some(SSH_KEY))
            for login in ("ana", *some("no", "yes"))
        ],
        "allowances": [{"account": who, **maybe(keys=0, expires="36h")} for who in some("*", "ana")],
    }


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 12))])
def test_applying_what_get_printed_or_the_same_file_again_changes_nothing(fleet, pins, seed):
    chance = random.Random(seed)
    for _ in range(5):
        file, prune = random_file(chance), chance.random() < 0.6
        apply(fleet, file, prune=prune)
        before, printed = rows(fleet), get(fleet)
        pins.clear()
        assert SECRET not in str(printed)
        for answer in (apply(fleet, printed, prune=True), apply(fleet, file, prune=prune)):
            assert (answer.changes, answer.details, answer.operations) == (False, [], [])
        assert (rows(fleet), pins) == (before, [])


def test_get_prints_what_was_asked_for_without_defaults_or_secrets(whole):
    hidden = [
        CHAT,
        CODER | {"env": {"A": "(unchanged)"}, "args": ["--hf-token", "(unchanged)", "--temp", "0.5"]},
        FAR | {"endpoints": ["http://:(unchanged)@127.0.0.1:1/v1"], "api_key": "(unchanged)"},
    ]
    assert get(whole) == WHOLE | {"models": hidden}
    assert list(get(whole, OPERATOR)) == ["models", "labels", "power_budgets", "slurm", "schedules"]
    seen = get(whole, Caller("vera", "viewer"))
    assert seen["models"][1]["args"] == ["(unchanged)"] and "accounts" not in seen
    assert not apply(whole, seen, OPERATOR, prune=True).changes


def test_a_dry_run_does_not_call_a_new_secret_unchanged(whole):
    tried = apply(whole, {"models": [FAR | {"name": "new"}]}, dry_run=True)
    assert "    api_key: (secret)" in tried.details and SECRET not in tried.model_dump_json()


def test_an_edited_model_keeps_its_secrets_and_its_pin_unless_it_is_refreshed(whole, pins):
    file = get(whole)
    file["models"][1]["replicas"], file["models"][2]["slots"] = 2, 9
    before, tried = rows(whole), apply(whole, file, OPERATOR, dry_run=True)
    assert tried.details[:2] == ["~ model coder", "    replicas: (not set) -> 2"]
    assert SECRET not in tried.model_dump_json() and rows(whole) == before
    assert apply(whole, file, OPERATOR).operations == ["model/coder", "model/far"]
    coder, far = (read(whole, models.require, name) for name in ("coder", "far"))
    assert (coder.version, coder.spec.env, coder.spec.args, pins) == (1, CODER["env"], CODER["args"], [])
    assert (far.spec.api_key, far.spec.endpoints) == (SECRET, FAR["endpoints"])
    apply(whole, file, refresh=True)
    assert pins == ["chat", "coder"]


def test_a_token_in_an_endpoints_path_is_withheld_and_each_endpoint_keeps_its_own(state):
    tokens = ["9f3aB7c1d2e4f5a6b7c8", "123e4567-e89b-12d3-a456-426614174000", "sk-abcdefghijklmnopq"]
    plain = "http://127.0.0.1:1/deployments/Meta-Llama-3.1-8B-Instruct/v1"
    urls = [plain, *(f"http://127.0.0.1:1/{token}/v1" for token in tokens)]
    apply(state, {"models": [{"name": "far", "endpoints": urls}]})
    (far,) = get(state)["models"]
    assert far["endpoints"] == [plain, *["http://127.0.0.1:1/(unchanged)/v1"] * 3]
    apply(state, {"models": [far | {"slots": 2}]})
    assert read(state, models.require, "far").spec.endpoints == urls
    with pytest.raises(Refused, match="write them all out"):
        apply(state, {"models": [far | {"endpoints": far["endpoints"][:2]}]})


@pytest.mark.parametrize(
    "args",
    [
        ["--header", f"X-Api-Key: {SECRET}"],
        ["--api-keys", SECRET],
        ["--auth", SECRET],
        ["--extra", f'{{"pass": "{SECRET}"}}'],
        ["--extra", f"ghp_0123456789abcdef{SECRET}"],
    ],
)
def test_a_credential_in_args_is_withheld_and_a_count_of_tokens_is_not(args):
    counts = ["--max-num-batched-tokens", "8192", "--enable-pass", "fusion"]
    spec = ModelSpec(name="m", source=WEIGHTS.source, engine="vllm", args=args + counts)
    assert secrets.withheld(spec).args == [args[0], "(unchanged)", *counts]


@pytest.mark.parametrize("route", ["/apply", "/desired-state"])
def test_a_stored_secret_goes_to_no_new_place(whole, route):
    _, coder, far = get(whole)["models"]
    for model in (
        far | {"endpoints": [*far["endpoints"], "http://127.0.0.1:2/v1"]},
        far | {"endpoints": ["http://:(unchanged)@127.0.0.1:2/v1"], "api_key": "new"},
        coder | {"args": ["--chat-template", "(unchanged)"]},
        coder | {"env": {"B": "(unchanged)"}},
        coder | {"name": "other"},
    ):
        answer = asyncio.run(Listener(whole).api().post(route, json={"models": [model]}))
        assert answer.is_client_error and "in place of (unchanged)" in answer.text, model
        assert SECRET not in answer.text


def test_a_refusal_in_any_section_leaves_all_as_it_was(whole):
    before, early = rows(whole), {"labels": {"gpu2": {"a": "b"}}, "models": [CHAT | {"replicas": 2}]}
    for late, words in (
        ({"accounts": [{"login": "bob", "groups": ["lba"]}]}, "account bob is in the group 'lba'"),
        ({"accounts": [{"login": "bob", "uid": 5001}]}, "account bob: the uid 5001 is that of ana"),
        ({"accounts": [{"login": "ana", "uid": 5009}]}, "account ana: its uid is 5001"),
        ({"accounts": [{"login": "bob"}, {"login": "bob"}]}, r"line \d+: accounts: two entries"),
        ({"slurm": {"controller": "gpu2"}}, "slurm: Slurm is enabled with controller gpu1"),
        ({"slurm": {"config": "Prolog=/x"}}, "slurm config: .*line 1"),
        ({"schedules": [NIGHT | {"days": "moon"}]}, "schedule night: 'moon' is not a day"),
        ({"labels": {id: {"llmgw.io/room": id} for id in ("gpu1", "gpu2")}}, "rack:r1 cannot be in"),
    ):
        with pytest.raises(Refused, match=words):
            apply(whole, early | late)
    assert rows(whole) == before


def test_an_operator_changes_only_what_the_commands_let_an_operator_change(whole):
    file = get(whole)
    for edit in (
        {"power_budgets": {}},
        {"slurm": file["slurm"] | {"users": "llmgw"}},
        {"slurm": file["slurm"] | {"nodes": ["gpu1", "gpu2", "gpu3"]}},
        {"slurm": {}},
        {"models": [CHAT | {"args": ["--temp", "1"]}]},
        {"groups": [{"name": "lab"}]},
        {"accounts": [*file["accounts"], {"login": "eve", "role": "admin"}]},
        {"accounts": [file["accounts"][0], file["accounts"][1] | {"role": "admin"}]},
        {"accounts": []},
        {"allowances": [{"account": "ana"}]},
    ):
        with pytest.raises(Forbidden):
            apply(whole, file | edit, OPERATOR, prune=True, partial=True)
    allowed = {"labels": {}, "schedules": [], "slurm": file["slurm"] | {"auto": {"spare_gpus": 1}}}
    apply(whole, file | allowed, OPERATOR, prune=True)
    assert get(whole) == file | allowed


def test_only_prune_removes_and_only_from_the_sections_that_are_there(whole):
    empty = {name: type(section)() for name, section in WHOLE.items()}
    assert not apply(whole, empty).changes
    assert removed(apply(whole, {"models": [CHAT, FAR], "accounts": None}, prune=True)) == ["model coder"]
    with pytest.raises(BadInput, match="no section"):
        apply(whole, {}, prune=True)
    listed = removed(apply(whole, empty, ADA, prune=True, dry_run=True))
    with whole.store.writing() as db:
        accounts.add(db, "ada", NewAccount(login="new"))
    with pytest.raises(Refused, match="would now also remove account new"):
        apply(whole, empty, ADA, prune=True, confirmed=listed)
    apply(whole, empty, ADA, prune=True, confirmed=[*listed, "account new"])
    assert get(whole) == empty | {"accounts": WHOLE["accounts"][:1]}
    with pytest.raises(Refused, match="write `uid: 5001` if the same person is back"):
        apply(whole, {"accounts": [{"login": "ana"}]})


def test_an_empty_cluster_is_rebuilt_as_far_as_can_be(whole, tmp_path):
    file, new = get(whole), open_state(ServerConfig(state_dir=tmp_path / "new"))
    with pytest.raises(Refused, match=r"(?s)--partial.*model coder.*model far.*slurm shared.*slurm config"):
        apply(new, file)
    assert get(new)["accounts"] == []
    assert sum(each.startswith("Left out") for each in apply(new, file, partial=True).warnings) == 4
    settings = {key: value for key, value in file["slurm"].items() if key not in ("shared", "config")}
    assert get(new) == file | {"models": [CHAT], "slurm": settings}
    with new.store.writing() as db:
        add_nodes(db, 2)
        enable_slurm(db, "gpu1", "gpu2")
    apply(new, {"models": [CODER, FAR]})
    apply(new, file)
    assert get(new) == file
    new.store.close()


@pytest.mark.parametrize("claim", ["groups", None])
def test_the_accounts_of_an_issuer_take_only_what_it_does_not_set_and_are_never_pruned(state, claim):
    sso = SsoSettings(issuer="http://127.0.0.1:1", client_id="llmgw", client_secret="x", groups_claim=claim)
    state = replace(state, config=state.config.model_copy(update={"sso": sso}))
    with state.store.writing() as db:
        accounts.add(db, "sso", NewAccount(login="ben"))
        identities.put(db, Identity(login="ben", issuer=sso.issuer, subject="s1", vouched_at=0))
    assert get(state)["accounts"] == []
    ben, with_budget = (
        {"login": "ben", "role": "admin", "budget": "1M/day"},
        {"sso": "s1", "budget": "1M/day"},
    )
    assert "ignored: role" in apply(state, {"accounts": [ben]}).warnings[0]
    assert get(state)["accounts"] == [{"login": "ben"} | with_budget]
    with pytest.raises(Refused, match="account ben: the subject s2 has not signed in"):
        apply(state, {"accounts": [ben | {"sso": "s2"}]})
    apply(state, {"accounts": [ben | with_budget]})
    assert read(state, accounts.existing, "ben").role == ("user" if claim else "admin")
    assert not apply(state, get(state), prune=True).changes
    assert removed(apply(state, {"accounts": []}, prune=True)) == ["settings of account ben"]
    assert (read(state, accounts.existing, "ben").role, get(state)["accounts"]) == ("user", [])


def test_all_nodes_never_takes_an_excluded_node_from_an_existing_slurm(state):
    with state.store.writing() as db:
        add_nodes(db, 3)
    settings = {"controller": "gpu1", "existing": True, "all_nodes": True, "excluded": ["gpu3"]}
    assert apply(state, {"slurm": settings | {"names": {"gpu2": "n2"}}}).operations == ["slurm"]
    assert read(state, slurm.member_ids) == ["gpu1", "gpu2"]
    assert get(state)["slurm"] == settings | {"names": {"gpu2": "n2"}}


def test_labels_follow_holds_and_an_update_that_interrupts_needs_consent(state, pins):
    with state.store.writing() as db:
        add_nodes(db, 3)
        facility.hold(db, state.config, "ann", HoldRequest(domain="rack:r1"))
    apply(state, {"models": [CHAT], "labels": {}})
    with state.store.writing() as db:
        reconcile(db, state)
        serve_all(db)
    update = {"models": [CHAT | {"context": 64}]}
    with pytest.raises(NeedsConsent):
        apply(state, update)
    apply(state, update | {"labels": {"gpu2": {"llmgw.io/rack": "r2"}}})
    assert read(state, claims.nodes_of, "hold:rack:r1") == ["gpu1"]


def test_a_lower_allowance_for_everyone_spares_an_account_that_gets_its_own(state):
    apply(state, {"accounts": [{"login": "ana"}], "allowances": [{"account": "*", "rpm": 50}]})
    with state.store.writing() as db:
        keys.create(db, "ana", KeyRequest(name="k"), admin=False)
    apply(state, {"allowances": [{"account": "*", "rpm": 1}, {"account": "ana", "rpm": 20}]})
    assert [key.rpm for key in read(state, stored_keys.of_account, "ana")] == [20]


def test_a_uid_that_is_given_out_meanwhile_makes_it_decide_again(state, monkeypatch):
    prepare = new_accounts.prepare

    def overtaken(*arguments):
        monkeypatch.setattr(new_accounts, "prepare", prepare)
        with state.store.writing() as db:
            accounts.add(db, "ada", NewAccount(login="quick"))
        return prepare(*arguments)

    monkeypatch.setattr(new_accounts, "prepare", overtaken)
    apply(state, {"accounts": [{"login": "ana", "role": "admin"}]})
    assert [each["uid"] for each in get(state)["accounts"]] == [70_001, 70_000]
    assert sorted(each.kind for each in read(state, grants.made_by, TOKEN_HOLDER, 0)) == ["account", "role"]


def test_too_many_changes_are_made_in_turns(state, monkeypatch):
    monkeypatch.setattr(draft, "MOST_ONE_BY_ONE", 2)
    file = {"groups": [{"name": name} for name in "abc"], "accounts": [{"login": "ana", "groups": ["c"]}]}
    with pytest.raises(Refused, match="the most at a time"):
        apply(state, file)
    assert [len(apply(state, file, partial=True).details) for _ in range(3)] == [2, 2, 0]


@pytest.mark.parametrize("size", [200, pytest.param(5000, marks=pytest.mark.long)])
def test_accounts_and_labels_are_written_in_bulk(state, size):
    people = [{"login": f"u{n:04}", "uid": 70_000 + n, "groups": ["lab"]} for n in range(size)]
    racks = {f"n{n}": {"llmgw.io/rack": f"r{n // 20}", "team": "cv"} for n in range(size // 5)}
    file, statements = {"labels": racks, "groups": [{"name": "lab"}], "accounts": people}, []
    state.store.before_write = lambda db: event.listen(db, "before_execute", lambda *_: statements.append(1))
    apply(state, file)
    assert len(statements) < 50 + 3 * len(racks)
    assert {name: get(state)[name] for name in file} == file

    with state.store.writing() as db:
        keys.create(db, "ada", KeyRequest(name="k", account="u0007"), admin=True)
    statements.clear()
    people = [each | {"role": "viewer", "groups": ["new"], "budget": "1M/day"} for each in people]
    apply(state, {"groups": [{"name": "new"}], "accounts": people})
    assert len(statements) < 50 + size / 10
    assert get(state)["accounts"] == people
    assert [key.group for key in read(state, stored_keys.every)] == ["new"]
    assert sum(each.kind == "role" for each in read(state, grants.made_by, TOKEN_HOLDER, 0)) == size

    statements.clear()
    apply(state, {"accounts": people[:1]}, prune=True)
    assert len(statements) < 50 + size / 10
    assert (get(state)["accounts"], read(state, stored_keys.valid)) == (people[:1], [])
