"""`llmgw server replace-token`, against a listener that keeps running."""

import asyncio
import json
import shutil
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from llmgw.cli.main import app
from llmgw.control.access import admin_token, theft
from llmgw.control.access.personal_tokens import create as create_token
from llmgw.proto.accounts import Caller, TokenRequest
from llmgw.store import accounts, keys, personal_tokens
from llmgw.util.errors import Refused
from tests.store.test_fixtures import FILES, load

PASSWORD = "a long and unguessable password"


def ssh_key():
    import asyncssh

    return asyncssh.generate_private_key("ssh-ed25519").export_public_key().decode().strip()


@pytest.fixture
def replace(state, tmp_path):
    (file := tmp_path / "server.yaml").write_text("state_dir: state\n")

    def run(*flags):
        command = ["server", "replace-token", *map(str, flags), "--config", str(file)]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return run


async def post(client, path, **body):
    answer = await client.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


async def status(client, path="/me"):
    return (await client.get(path)).status_code


def active_keys(state):
    with state.store.reading() as db:
        return {key.name for key in keys.every(db) if key.state == "active"}


async def test_all_that_a_thief_made_ends_and_what_others_made_stays(listener, state, replace, cheap_hashes):
    thief, ada, hers, his = listener.api(), listener.api("ada"), ssh_key(), ssh_key()
    await post(thief, "/keys", name="before")
    await post(ada, "/accounts/vera", ssh_keys=[hers])
    stolen_at = (await post(ada, "/tokens", name="mark", account="uma"))["created_at"]
    await post(thief, "/keys", name="stolen")
    await post(thief, "/accounts/vera", role="admin", ssh_keys=[hers, his])
    await post(thief, "/passwords/otto", password=PASSWORD)
    await post(thief, "/accounts", login="eve", role="admin")
    as_eve = listener.api(token=(await post(thief, "/tokens", name="back-door", account="eve"))["token"])
    sessions = [await listener.browser(), await listener.browser("uma")]
    await state.store.write(create_token, Caller("uma", "user"), TokenRequest(name="by-link"))
    await post(as_eve, "/keys", name="second-hand", account="uma")
    await post(ada, "/keys", name="innocent")

    done = replace("--since", stolen_at, "--yes", "--json")

    assert sorted((each["kind"], each["account"] or "") for each in json.loads(done.stdout)["made"]) == [
        *[("key", ""), ("key", "uma"), ("password", "otto"), ("role", "eve"), ("role", "vera")],
        *[("ssh_key", "vera"), ("token", "eve"), ("token", "uma")],
    ]
    assert [await status(thief), await status(as_eve), await status(ada)] == [401, 401, 200]
    assert [await status(session, "/admin/account") for session in sessions] == [303, 303]
    assert await status(listener.api("uma")) == 200
    assert active_keys(state) == {"before", "innocent"}
    owner = listener.api(token=state.config.admin_token_file.read_text().strip())
    now = {each["login"]: each for each in (await owner.get("/accounts")).json()}
    assert (now["vera"]["role"], now["vera"]["ssh_keys"]) == ("viewer", [hers])
    assert (now["eve"]["role"], now["otto"]["has_password"]) == ("user", False)


async def test_a_key_that_the_thief_revived_or_prolonged_ends_when_it_would_have(listener, state, replace):
    thief, ada = listener.api(), listener.api("ada")
    for name in ("expired", "prolonged", "shortened"):
        await post(ada, "/keys", name=name, expires=3600)
    stolen_at = time.time()
    with state.store.writing() as db:
        keys.change(db, keys.named(db, "expired", "ada")[0], expires_at=1.0)
        before = {key.name: key.expires_at for key in keys.every(db)}
    await post(thief, "/keys/change", name="expired", clear=["expires"])
    await post(thief, "/keys/change", name="prolonged", expires=7200)
    await post(thief, "/keys/change", name="prolonged", expires=9000)
    before["shortened"] = (await post(thief, "/keys/change", name="shortened", expires=1800))["expires_at"]

    assert len(json.loads(replace("--since", stolen_at, "--yes", "--json").stdout)["made"]) == 2
    with state.store.reading() as db:
        assert {key.name: key.expires_at for key in keys.every(db)} == before


async def test_nothing_changes_in_a_dry_run_or_without_a_yes(listener, state, replace):
    await post(listener.api(), "/keys", name="app")
    assert "API key app" in replace("--dry-run").stdout
    with pytest.raises(Refused, match="--yes"):
        replace()
    assert (await status(listener.api()), active_keys(state)) == (200, {"app"})


async def test_a_routine_replacement_revokes_nothing_and_begins_the_next_list(listener, state, replace):
    await post(listener.api(), "/keys", name="app")
    assert "Nothing that was made with the old token is revoked" in replace("--keep").stderr
    assert (await status(listener.api()), active_keys(state)) == (401, {"app"})
    assert json.loads(replace("--dry-run", "--json").stdout)["made"] == []
    assert "API key app" in replace("--dry-run", "--since", "1h").stdout


async def test_a_request_that_was_held_back_is_refused_afterwards(listener, state, replace):
    reading, replaced = asyncio.Event(), asyncio.Event()

    async def body():
        reading.set()
        await replaced.wait()
        yield b'{"name": "late"}'

    headers = {"Content-Type": "application/json"}
    sending = asyncio.create_task(listener.api().post("/keys", content=body(), headers=headers))
    await reading.wait()
    replace("--keep")
    replaced.set()
    assert ((await sending).status_code, active_keys(state)) == (401, set())


def test_a_server_that_missed_two_replacements_arrives_at_the_same_token(state, replace, tmp_path):
    other = state.config.model_copy(update={"state_dir": tmp_path / "other"})
    shutil.copytree(state.config.state_dir, other.state_dir)
    first = other.admin_token_file.read_text()
    replace("--keep")
    replace("--keep")
    with state.store.reading() as db:
        admin_token.update_file(db, other)
    assert first != other.admin_token_file.read_text() == state.config.admin_token_file.read_text()


def test_what_the_token_made_in_the_first_release_is_found_too(tmp_path):
    with closing(load(FILES[0], tmp_path / "old.db")) as store:
        store.migrate()
        with store.writing() as db:
            assert keys.valid(db) and personal_tokens.listing(db)
            assert theft.findings(db, theft.suspects(db, 0)) == theft.revoke(db, 0) != []
            assert not [key for key in keys.every(db) if key.state == "active"]
            assert not [each for each in accounts.current(db) if each.has_password or each.role != "user"]
