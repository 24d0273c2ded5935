"""Revoking by a secret, which then shows nowhere."""

import pytest

from llmgw.control.access import keys
from llmgw.security.tokens import new_token
from llmgw.store import keys as stored

KEY = new_token(keys.PREFIX)


async def make(listener, kind="keys", name="app"):
    made = (await listener.api().post(f"/{kind}", json={"name": name, "account": "uma"})).json()
    return made.get("key") or made["token"]


async def revoke(api, which, kind="keys"):
    return await api.post(f"/{kind}/revoke", json={"which": which})


@pytest.mark.parametrize("kind", ["keys", "tokens"])
@pytest.mark.parametrize(
    "form",
    [str, lambda s: s[:-39], lambda s: s[:-39] + "…", lambda s: s[:-5], lambda s: f"Bearer {s}"],
    ids=["value", "prefix", "listed", "cut", "header"],
)
async def test_a_value_or_a_prefix_revokes_just_that_one(listener, kind, form):
    secret, admin = await make(listener, kind), listener.api()
    await make(listener, kind, "other")
    assert (await revoke(listener.api("otto"), form(secret), kind)).status_code == 404
    answer = await revoke(admin, form(secret), kind)
    assert answer.json()["name"] == "app"
    left = {each["name"] for each in (await admin.get(f"/{kind}")).json() if not each.get("revoked_at")}
    assert left & {"app", "other"} == {"other"}
    again = await revoke(admin, form(secret), kind)
    assert secret[-39:-25] not in answer.text + again.text + (await admin.get("/events")).text


@pytest.mark.parametrize("kind", ["keys", "tokens"])
async def test_a_secret_that_matches_nothing_is_not_repeated(listener, kind):
    real = await make(listener, kind)
    same_prefix = real[:-39] + "x" * 39
    for given in (same_prefix, KEY, KEY[:20], new_token("llmgw-pat-"), new_token(), real[-43:], real[:-43]):
        for api in (listener.api(), listener.api("uma")):
            for answer in (await revoke(api, given, kind), await api.delete(f"/{kind}/{given}")):
                assert answer.is_client_error
                assert given[-7:] not in answer.text
    assert (await revoke(listener.api("uma"), real, kind)).is_success


async def test_of_several_secrets_in_one_text_none_is_passed_over(listener):
    one, two, token = await make(listener), await make(listener, name="two"), await make(listener, "tokens")
    for text in (f"{one}\n{two}", f"{one} {token}"):
        assert "several keys or tokens" in (await revoke(listener.api(), text)).json()["error"]
    assert (await revoke(listener.api(), f"KEY={one}\nBearer {one}")).json()["name"] == "app"


@pytest.mark.parametrize(("kind", "tried"), [("keys", "tokens"), ("tokens", "keys")])
async def test_a_secret_of_the_other_kind_gets_the_right_command(listener, kind, tried):
    answer = await revoke(listener.api(), await make(listener, kind), tried)
    assert f"`llmgw ctl {kind} revoke`" in answer.json()["error"]


async def test_a_shared_prefix_revokes_neither_key(listener, state, monkeypatch):
    made = iter([KEY, KEY[:13] + "y" * 39])
    monkeypatch.setattr(keys, "new_token", lambda _: next(made))
    for name in ("one", "two"):
        await make(listener, name=name)
    answer = await revoke(listener.api(), KEY[:30])
    assert answer.json()["error"].startswith("several keys have that prefix (one of uma, two of uma)")
    assert (await revoke(listener.api(), KEY)).json()["state"] == "revoked"
    assert (await revoke(listener.api(), KEY[:13])).status_code == 409
    assert [key.state for key in await state.store.read(stored.every)] == ["revoked", "active"]


def test_the_command_sends_it_in_the_body_and_prints_it_nowhere(api, llmgw):
    api.on_action("POST /keys/revoke", {"name": "app", "prefix": "sk", "created_at": 0})
    done = [
        llmgw("ctl", "keys", "revoke", "-", stdin=KEY + "\n"),
        llmgw("ctl", "keys", "revoke", KEY, "--account", "ann"),
        llmgw("ctl", "keys", "revoke", KEY, KEY),
        llmgw("ctl", "tokens", "revoke", "name", f"--{KEY}"),
        llmgw("ctl", "keys", "revoke", "-", stdin=KEY + " " * 1000 + new_token(keys.PREFIX)),
    ]
    assert [each.returncode for each in done] == [0, 0, 2, 2, 2]
    assert api.bodies == [{"which": KEY, "account": None}, {"which": KEY, "account": "ann"}]
    assert KEY[13:] not in "".join(each.stdout + each.stderr for each in done)
