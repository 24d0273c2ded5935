"""Every route of the real application against the tables in roles/."""

import re
from pathlib import Path

import pytest
from fastapi import APIRouter
from fastapi.routing import iter_route_contexts

from llmgw.api.app import with_routes
from llmgw.api.roles import needs, role_of
from llmgw.control.models.changes import prepare_model
from llmgw.proto.models import ModelSpec
from llmgw.store import replica_failures, replicas
from tests.support import stored
from tests.support.admin import LOGINS, URL, Listener
from tests.support.stored import at_once

NAMED = {"name": "x", "model": "x", "login": "uma"}
"""Pages take their subject from the query."""
DRY_RUNS = [route for route in iter_route_contexts(with_routes().routes) if "/dry-run/" in route.path]
ORDER = ["user", "viewer", "operator", "admin"]


def expected():
    table = {}
    for file in sorted((Path(__file__).parent / "roles").glob("*.txt")):
        for line in file.read_text().splitlines():
            if words := line.partition("#")[0].split():
                role, methods, path = words
                for method in methods.split(","):
                    assert table.setdefault((method, path.replace(":path}", "}")), role) == role, line
    # A dry run needs what its command needs.
    for route in DRY_RUNS:
        for method in route.methods:
            table[method, route.path_format] = table[method, route.path_format.replace("/dry-run", "")]
    return table


def for_browsers(path):
    return path.startswith(("/admin", "/temporal"))


def filled(path):
    return re.sub(r"\{\w+\}", "x", path)


@pytest.fixture
def listener(state):
    return Listener(state).with_accounts()


def test_every_route_has_the_role_that_the_table_gives_it(listener):
    found = {
        (method, route.path_format): role_of(route) or "open"
        for route in iter_route_contexts(listener.app.routes)
        for method in route.methods or ["GET"]
    }
    assert found == expected()


async def test_each_role_is_refused_what_it_may_not_do_and_let_through_to_the_rest(listener):
    browsers = {role: await listener.browser(LOGINS[role]) for role in ORDER}
    tokens = {
        role: listener.visitor(headers={"Authorization": f"Bearer {listener.tokens[LOGINS[role]]}"})
        for role in ORDER
    }
    wrong = []
    for (method, path), least in sorted(expected().items(), key=lambda each: "sign-out" in each[0][1]):
        if least == "open":
            continue
        for role in ORDER[: ORDER.index(least) + 1]:
            for clients in [tokens, browsers] if for_browsers(path) else [tokens]:
                answer = await clients[role].request(method, filled(path), headers={"Origin": URL})
                refused = answer.status_code == 403 and (method == "HEAD" or "needs the role" in answer.text)
                if refused != (role != least) or answer.status_code == 401:
                    wrong.append((role, method, path, answer.status_code))
    assert wrong == []


async def test_no_closed_route_answers_a_stranger(listener):
    stranger, guesser = listener.visitor(), listener.visitor(headers={"Authorization": "Bearer llmgw-pat-x"})
    for (method, path), least in expected().items():
        if least != "open":
            answer = await stranger.request(method, filled(path))
            if for_browsers(path) and method in ("GET", "HEAD"):
                assert answer.headers["location"].startswith("/admin/sign-in?next="), path
            else:
                assert answer.status_code == 401, path
            assert (await guesser.request(method, filled(path))).status_code == 401, path


async def test_no_change_goes_through_on_a_cookie_alone(listener):
    browser = await listener.browser("ada")
    own = browser.headers.pop("X-CSRF-Token")
    anothers = (await listener.browser("ada")).headers["X-CSRF-Token"]
    for (method, path), least in expected().items():
        if least == "open" or method in ("GET", "HEAD"):
            continue
        for forged in (
            {},
            {"data": {"csrf": anothers}},
            {"headers": {"X-CSRF-Token": anothers}},
            {"data": {"csrf": own}, "headers": {"Origin": "http://127.0.0.1:8000"}},
        ):
            answer = await browser.request(method, filled(path), **forged)
            assert answer.status_code == (403 if for_browsers(path) else 401), (path, forged)


async def test_a_route_that_names_no_role_is_for_admins_and_the_highest_of_several_counts(state, monkeypatch):
    router = APIRouter()
    router.get("/forgotten")(lambda: "in")
    router.get("/both", dependencies=needs("admin") + needs("user"), name="both")(lambda: "in")
    monkeypatch.setattr("llmgw.api.usage.router", router)
    monkeypatch.setattr("tests.support.admin._routes", with_routes)
    listener = Listener(state).with_accounts()
    for path in ("/forgotten", "/both"):
        assert (await listener.api("otto").get(path)).status_code == 403
        assert (await listener.api("ada").get(path)).json() == "in"


TRUSTED = {"source": "hf:org/a", "profiles": [{"engine": "vllm", "args": ["--trust-remote-code"]}]}
OWN_CODE = {"source": "hf:org/a", "trust_remote_code": True}
TUNED = {"source": "hf:org/a", "engine": "vllm", "args": ["--dtype", "half"], "env": {"A": "b"}}
ROUTED = {"endpoints": ["http://127.0.0.1:1/v1"], "api_key": "upstream-secret"}


# What was there, what an operator applies, and whether they may.
DEPLOYS = [
    (None, {"source": "hf:org/a"}, True),
    (None, {"source": "file:/etc/shadow"}, False),
    (None, {"source": "shared:/srv/m.gguf"}, False),
    (None, TRUSTED, False),
    (None, ROUTED, False),
    (TRUSTED, TRUSTED | {"replicas": 3}, True),
    (TRUSTED, TRUSTED | {"source": "hf:someone/else"}, False),
    (TRUSTED, TRUSTED | {"profiles": [{"engine": "vllm", "args": ["--other"]}]}, False),
    ({"source": "file:/srv/a"}, {"source": "file:/srv/a", "context": 512}, True),
    ({"source": "file:/srv/a"}, {"source": "file:/srv/b"}, False),
    (None, OWN_CODE, False),
    (OWN_CODE, OWN_CODE | {"replicas": 3}, True),
    (OWN_CODE, OWN_CODE | {"source": "hf:someone/else"}, False),
    (None, TUNED, False),
    (TUNED, TUNED | {"args": "--dtype half", "replicas": 3}, True),
    (TUNED, TUNED | {"args": ["--dtype", "auto"]}, False),
    (TUNED, TUNED | {"engine": "sglang"}, False),
    (TUNED, TUNED | {"env": {"LD_PRELOAD": "/tmp/mine.so"}}, False),
    (None, {"source": "hf:org/a", "env": {"A": "b"}}, False),
    (None, {"source": "hf:org/a", "adapters": {"sql": "hf:org/b"}, "tool_parser": "hermes"}, True),
    (None, {"source": "hf:org/a", "adapters": {"local": "file:/srv/b"}}, False),
    (ROUTED, ROUTED, True),
    (ROUTED, ROUTED | {"endpoints": ["http://127.0.0.1:2/v1"]}, False),
]


async def test_an_operator_cannot_deploy_what_reaches_beyond_a_model(listener, monkeypatch):
    applied = []

    async def apply(cluster, author, request, on_new_code, precondition):
        applied.append(author)
        return []

    monkeypatch.setattr("llmgw.control.models.changes.apply", apply)
    for number, (before, after, allowed) in enumerate(DEPLOYS):
        name = f"m{number}"
        if before:
            await listener.cluster.store.write(
                at_once, prepare_model, "ada", ModelSpec(name=name, **before), None
            )
        for login in ("otto", "ada"):
            await listener.api(login).post("/apply", json={"models": [{"name": name, **after}]})
        assert applied == (["otto", "ada"] if allowed else ["ada"]), (before, after)
        applied.clear()


async def test_nothing_that_is_read_holds_a_secret(listener):
    await listener.api().post("/apply", json={"models": [{"name": "x", **ROUTED}]})
    await listener.api().post("/passwords/uma", json={"password": "plum violin harbour"})
    secrets = ["upstream-secret", "plum violin", "$argon2", *listener.tokens.values()]
    browser = await listener.browser("ada")
    assert "127.0.0.1:1" in (await listener.api("vera").get("/models")).text
    for method, path in expected():
        if method == "GET":
            token = {"Authorization": f"Bearer {listener.tokens['ada']}"}
            options = {"params": NAMED} if for_browsers(path) else {"headers": token}
            text = (await browser.get(filled(path), **options)).text
            assert [secret for secret in secrets if secret in text] == [], path


async def test_a_failed_engines_log_reaches_an_operator_and_by_no_route_a_viewer(listener, state):
    crashed = stored.READY.model_copy(update={"state": "failed", "log_tail": "someone-s-prompt"})
    with state.store.writing() as db:
        stored.add_node(db, "x")
        stored.add_model(db, "x", profiles=[{"memory": "1GiB"}])
        stored.reconcile(db, state)
        (replica,) = replicas.every(db)
        replicas.set_status(db, replica.id, "x", crashed)
        replica_failures.fail(db, replica.id, "it crashed", 600)
    for path in ("/replicas", "/operations/model/x"):
        assert crashed.log_tail in (await listener.api("otto").get(path)).text
    viewer = listener.visitor(headers={"Authorization": f"Bearer {listener.tokens['vera']}"})
    for method, path in expected():
        if method == "GET":
            for id in ("x", "model/x"):
                answer = await viewer.get(
                    re.sub(r"\{\w+\}", id, path), params=NAMED | {"id": id} if for_browsers(path) else {}
                )
                assert crashed.log_tail not in answer.text, path
