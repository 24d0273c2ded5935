"""Whose keys and usage each role sees and changes."""

import time

import pytest

from llmgw.control.usage.traffic import take
from llmgw.proto.traffic import Batch, KeyUse, TrafficReport
from llmgw.security.tokens import digest
from tests.support.admin import Listener


@pytest.fixture
async def listener(state):
    """The user uma and the operator otto each have a key that has made one request."""
    listener, used = Listener(state).with_accounts(), []
    for login in ("uma", "otto"):
        made = await listener.api().post("/keys", json={"name": f"={login}/é", "account": login})
        key = digest(made.json()["key"])
        used.append(KeyUse(key=key, model="m", requests=1, prompt_tokens=2, completion_tokens=3))
    now = time.time()
    report = TrafficReport(sender="w", batches=[Batch(sender="w", number=1, at=now - 1, usage=used)])
    await state.store.write(take, "g", report, now)
    return listener


async def test_a_user_sees_only_their_own_keys_and_usage_and_a_viewer_everyones(listener):
    user, viewer = listener.api("uma"), listener.api("vera")
    for path in ("/keys", "/usage"):
        assert [row["account"] for row in (await user.get(path)).json()] == ["uma"]
        assert {row["account"] for row in (await viewer.get(path)).json()} == {"uma", "otto"}
    assert sum(point["requests"] for point in (await user.get("/usage/series")).json()) == 1
    assert (await user.get("/usage.csv")).content.decode("utf-8-sig").splitlines()[1:] == [
        "'=uma/é,uma,m,1,2,3,0"
    ]
    for path in ("/keys", "/usage", "/usage.csv", "/usage/series"):
        assert (await user.get(path, params={"account": "otto"})).status_code == 403
    assert "sha256" not in (await viewer.get("/keys")).text


async def test_only_its_owner_or_an_admin_revokes_a_key(listener):
    assert (await listener.api("otto").delete("/keys/=uma/é")).status_code == 404
    assert (await listener.api("otto").delete("/keys/=uma/é?account=uma")).status_code == 403
    assert (await listener.api("uma").delete("/keys/=uma/é")).json()["state"] == "revoked"
    assert (await listener.api("ada").delete("/keys/=otto/é")).json()["state"] == "revoked"


async def test_a_user_makes_keys_once_an_admin_allows_it_and_cannot_allow_it_themselves(listener):
    user, allowance = listener.api("uma"), {"account": "uma", "rpm": 10, "expires": "30d"}
    assert (await user.post("/key-allowances", json=allowance)).status_code == 403
    assert (await user.post("/keys", json={"name": "mine"})).status_code == 403
    assert (await listener.api("ada").post("/key-allowances", json=allowance)).status_code == 200
    assert (await user.post("/keys", json={"name": "mine"})).status_code == 200
    assert (await user.get("/keys")).json()[-1]["rpm"] == 10
    assert (await listener.api("otto").get("/key-allowances")).json() == []


async def test_a_senseless_period_or_limit_is_refused(listener):
    admin = listener.api()
    for query in ("since=nan", "since=1e99", "until=-1", "since=9&until=1", "points=1000000", "key=%00"):
        assert (await admin.get(f"/usage/series?{query}")).status_code == 400, query
    for limit in ({"rpm": 0}, {"tpm": 10**30}, {"models": []}, {"expires": "30"}, {"expires": "0s"}):
        assert (await admin.post("/keys", json={"name": "k", **limit})).status_code == 400, limit
    for path in ("/usage/series", "/traffic"):
        assert len((await admin.get(f"{path}?since=0&until=9e10&points=50")).json()) <= 51


async def test_a_new_holder_of_a_login_sees_nothing_of_the_former_ones(listener):
    admin, store = listener.api(), listener.cluster.store
    for holder in (1, 2):
        made = await admin.post("/keys", json={"name": f"project-{holder}", "account": "uma"})
        await admin.delete("/accounts/uma")
        (await admin.post("/accounts", json={"login": "uma"})).raise_for_status()
        # A gateway reports the former holder's last request only now.
        late = KeyUse(
            key=digest(made.json()["key"]), model="m", requests=1, prompt_tokens=0, completion_tokens=0
        )
        batch = Batch(sender="late", number=holder, at=time.time(), usage=[late])
        await store.write(take, "g", TrafficReport(sender="late", batches=[batch]), time.time())
    token = (await admin.post("/tokens", json={"name": "t", "account": "uma"})).json()["token"]
    own = {"Authorization": f"Bearer {token}"}
    assert (await admin.get("/keys", headers=own)).json() == []
    assert (await admin.get("/usage", headers=own)).json() == []
    assert sum(point["requests"] for point in (await admin.get("/usage/series", headers=own)).json()) == 0
    assert {(row["account"], row["key"]) for row in (await admin.get("/usage")).json()} == {
        ("otto", "=otto/é"),
        ("uma~1", "=uma/é"),
        ("uma~1", "project-1"),
        ("uma~2", "project-2"),
    }


async def test_the_same_person_gets_their_usage_back_and_no_working_key(listener):
    admin = listener.api()
    await admin.delete("/accounts/uma")
    await admin.post("/accounts", json={"login": "uma", "same_person": True})
    assert [row["key"] for row in (await admin.get("/usage?account=uma")).json()] == ["=uma/é"]
    assert [key["state"] for key in (await admin.get("/keys?account=uma")).json()] == ["revoked"]
