"""The home page, the Groups page, and the dialogs of groups and keys."""

import json
import shlex
import socket
import time
import tomllib

import pytest

from llmgw.api.dashboard import client_settings, gateway_address
from llmgw.api.dashboard.gateway_address import GatewayAddress
from llmgw.config.server import ServerConfig
from llmgw.control.access import groups
from llmgw.control.access.own_models import OwnModel
from llmgw.proto.traffic import TableStatus
from llmgw.server import listener_tls
from llmgw.store import gateways, routes
from tests.dashboard.reading import MARKUP, confirm, get, post
from tests.gateway.harness import localhost_certificate
from tests.support import stored
from tests.support.admin import Listener

LAB = f"cn=Lab Müller,ou=/hpc{MARKUP}"
HERE = socket.gethostname()


@pytest.fixture
async def listener(state):
    listener = Listener(state).with_accounts()
    await state.store.write(stored.add_model, "open", aliases=["default"], context=4096)
    await state.store.write(stored.add_model, "closed")
    for name in (LAB, "secret-lab"):
        await listener.api().post("/groups", json={"name": name, "models": ["default"], "budget": "5M/day"})
    await listener.api().post("/accounts/uma", json={"groups": [LAB]})
    return listener


async def test_a_member_sees_only_their_own_groups_and_models_and_a_stranger_nothing(listener):
    member, stranger = await listener.browser("uma"), await listener.browser("vera")
    page = await get(member, "/home", model="closed")
    assert (
        "open default generate 4,096" in page.text and "closed" not in page.html and "secret" not in page.html
    )
    assert "of 5M tokens a day" in page.text
    assert LAB in page.text and "x-evil" not in dict(page.elements)
    assert page.by_id("playground") and page.links(dialogs=True)
    assert [each["name"] for each in (await listener.api("uma").get("/groups")).json()] == [LAB]
    assert len((await listener.api("vera").get("/groups")).json()) == 2

    page = await get(stranger, "/home")
    assert "Ask an admin" in page.text and not (page.by_id("model-open") or page.links(dialogs=True))
    for browser, model in ((stranger, "open"), (member, "closed")):
        assert (await post(browser, "/playground", model=model, messages="[]")).status == 403
    await listener.api().post("/keys", json={"name": "k", "account": "vera", "models": ["closed"]})
    page = await get(stranger, "/home")
    assert page.by_id("model-closed") and not (page.by_id("model-open") or page.by_id("playground"))


async def test_dialogs_change_only_what_was_edited_and_an_emptied_field_lifts_its_limit(listener):
    admin, api = await listener.browser("ada"), listener.api()

    async def edit(path, typed, **which):
        page = await post(admin, path, **(await get(admin, path, **which)).fields | typed)
        assert page.status == 200, page.text

    await api.post("/keys", json={"name": "k", "account": "uma", "rpm": 5, "tpm": 7, "expires": "1d"})
    await edit("/edit-key", {"rpm": "", "budget": "2k/day"}, name="k", account="uma")
    (key,) = (await api.get("/keys")).json()
    assert (key["rpm"], key["tpm"], key["budget"], key["group"]) == (None, 7, "2k/day", LAB) and key[
        "expires_at"
    ]
    await edit("/edit-group", {"models": ""}, name=LAB)
    assert (await api.get("/groups")).json()[0] == {
        "name": LAB,
        "models": None,
        "budget": "5M/day",
        "members": 1,
    }
    assert "exists" in (await post(admin, "/add-group", name=LAB)).text
    await edit("/edit-account", {"groups": f"{LAB}\r\nsecret-lab\r\n", "role": "user"}, login="uma")
    assert "1 key would be moved" in (await post(admin, "/remove-group", name=LAB)).text
    await confirm(admin, "/remove-group", name=LAB)
    assert (await api.get("/keys")).json()[0]["group"] == "secret-lab"


async def test_only_an_admin_sees_the_groups_that_only_the_provider_has_named(listener):
    await listener.cluster.store.write(groups.set_memberships, "sso", "otto", ["Physics"])
    assert (await get(await listener.browser("ada"), "/groups")).by_id("other-Physics")
    assert "Physics" not in (await get(await listener.browser("vera"), "/groups")).html
    answer = await listener.api().post("/dry-run/groups", json={"name": "physics", "budget": "1M/day"})
    assert "did you mean Physics" in answer.text


async def test_a_change_says_so_if_a_gateway_does_not_confirm_it(listener, monkeypatch):
    monkeypatch.setattr("llmgw.control.actions.propagation.LONGEST_WAIT", 0)
    store = listener.cluster.store
    for ahead, warnings in ((0, 1), (1, 0)):
        status = TableStatus(revision=await store.read(routes.revision) + ahead)
        await store.write(gateways.heard, "gateway", "worker", status, time.time())
        change = {"name": LAB, "budget": f"{ahead}/day"}
        assert (
            len((await listener.api().post("/groups?explain=true", json=change)).json()["warnings"])
            == warnings
        )


@pytest.mark.parametrize(
    ("settings", "browser", "url", "needs_authority"),
    [
        ({"gateway": {"tls": "off"}}, "head.example.org", "http://head.example.org:8080", False),
        ({"gateway": {"tls": "off"}}, "127.0.0.1", f"http://{HERE}:8080", False),
        ({"gateway": {"tls": "off"}, "admin_proxies": ["127.0.0.1"]}, "proxy", f"http://{HERE}:8080", False),
        ({"listen": "[::1]:81"}, "head", "http://[::1]:81", False),
        ({"gateway": {"tls": "cluster"}}, "not-in-the-certificate", f"https://{HERE}:8080", True),
        ({"gateway": {"tls": "cluster", "hosts": ["llm.test"]}}, "head", "https://llm.test:8080", True),
        (
            {"gateway": {"tls": "cluster", "public_url": "https://lb.test/ai/v1/"}},
            "x",
            "https://lb.test/ai",
            False,
        ),
        ({"gateway": {"tls": "cluster", "public_url": "https://h:8080"}}, "x", "https://h:8080", True),
    ],
)
def test_the_base_url_is_one_that_the_user_can_reach_and_verify(
    state, settings, browser, url, needs_authority
):
    config = ServerConfig(state_dir=state.config.state_dir, **settings)
    listener_tls.renew(config, state.authority)
    assert gateway_address.find(config, browser)[:2] == (url, needs_authority)


def test_with_the_sites_own_certificate_the_base_url_has_a_name_from_it(tmp_path):
    key, certificate = localhost_certificate(tmp_path)
    config = ServerConfig(gateway={"tls": {"key": key, "certificate": certificate}})
    assert gateway_address.find(config, "head")[:2] in [
        (f"https://{h}:8080", False) for h in ("localhost", "127.0.0.1")
    ]


def test_a_models_name_stays_text_in_every_line():
    gateway = GatewayAddress("https://[::1]:8080", True, False)
    model = OwnModel('it\'s $(id) "ü" \\', [], "generate", 4096, [])
    words = shlex.split(client_settings.curl(gateway, model).replace("\\\n", ""))
    assert json.loads(words[-1])["model"] == model.name and words[2:4] == ["--cacert", "llmgw-ca.pem"]
    clients = client_settings.by_client(gateway, model)
    assert tomllib.loads(clients["Codex"]["In ~/.codex/config.toml"])["model"] == model.name
    assert f"ANTHROPIC_MODEL={model.name}" in shlex.split(clients["Claude Code"]["In a shell"])
