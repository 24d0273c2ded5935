import json
import socket
import threading

import pytest
import uvicorn

from llmgw.control.access import sign_in
from tests.support.admin import Listener

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


def test_an_account_is_added_changed_listed_and_removed(api, llmgw, tmp_path):
    account = {"login": "ana", "uid": 70000, "role": "user", "name": "Ana N", "email": "", "ssh_keys": [KEY]}
    account["has_password"] = False
    api.on("GET /me", {"login": "admin", "role": "admin", "account": None})
    api.on("POST /accounts", account)
    api.on("POST /accounts/ana", account | {"ssh_keys": []})
    api.on("GET /accounts", [account])
    api.on("DELETE /accounts/ana", account)
    (tmp_path / "id.pub").write_text(f"{KEY}\r\n", encoding="utf-16")
    added = llmgw(
        "ctl", "accounts", "add", "ana", "--ssh-key", tmp_path / "id.pub", "--ssh-key", "-", stdin=KEY
    )
    assert added.stdout == "ana: added (role user, uid 70000, 1 ssh key)\n"
    assert (
        json.loads(llmgw("ctl", "accounts", "set", "ana", "--no-ssh-keys", "--json").stdout)["uid"] == 70000
    )
    assert [body["ssh_keys"] for body in api.bodies if body] == [[KEY], []]
    assert llmgw("ctl", "accounts", "list").stdout.split()[7:] == [
        "ana",
        "70000",
        "user",
        "no",
        "1",
        "-",
        "Ana",
        "N",
    ]
    assert llmgw("ctl", "accounts", "remove", "ana").stdout == "ana: removed; its files stay\n"


def test_a_private_key_is_never_sent(api, llmgw):
    result = llmgw(
        "ctl", "accounts", "add", "ana", "--ssh-key", "-", stdin="-----BEGIN RSA PRIVATE KEY-----\n"
    )
    assert (result.returncode, api.bodies) == (2, [])
    assert "standard input holds a private key" in result.stderr


@pytest.fixture
def served(state):
    """The variables that point the CLI at a real admin listener."""
    listener = Listener(state).with_accounts()
    server = uvicorn.Server(uvicorn.Config(listener.app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        yield {
            "LLMGW_ADMIN": f"127.0.0.1:{bound.getsockname()[1]}",
            "LLMGW_ADMIN_TOKEN": listener.tokens["admin"],
        }
        server.should_exit = True
        thread.join()


async def test_a_person_gets_a_password_and_a_token_and_acts_under_their_own_name(llmgw, state, served):
    llmgw("ctl", "accounts", "password", "uma", stdin="\ufeffplum violin harbour\r\n", env=served)
    token = llmgw("ctl", "tokens", "create", "my/laptop", "--account", "uma", env=served).stdout.strip()
    own = served | {"LLMGW_ADMIN_TOKEN": token}
    assert llmgw("ctl", "whoami", env=own).stdout == "uma (role user)\n"
    assert "1 ssh key" in llmgw("ctl", "accounts", "set", "uma", "--ssh-key", "-", stdin=KEY, env=own).stdout
    llmgw("ctl", "accounts", "password", stdin="plum violin harbour\nquite another phrase\n", env=own)
    assert await sign_in.with_password(state.store, "uma", "quite another phrase", "127.0.0.1")
    refused = llmgw("ctl", "nodes", env=own)
    assert (refused.returncode, "needs the role viewer" in refused.stderr) == (1, True)
    assert "my/laptop" in llmgw("ctl", "tokens", "list", env=own).stdout
    assert llmgw("ctl", "accounts", "sign-out", "uma", env=served).stdout == "uma: ended 1 session\n"
    llmgw("ctl", "tokens", "revoke", "my/laptop", "--account", "uma", env=served)
    assert "was revoked" in llmgw("ctl", "whoami", env=own).stderr
