import json

from llmgw.control.access import sign_in

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43


def test_an_account_is_added_changed_listed_and_removed(llmgw, served, tmp_path):
    def accounts(*words, stdin=""):
        return llmgw("ctl", "accounts", *words, stdin=stdin, env=served).stdout

    (tmp_path / "id.pub").write_text(f"{KEY}\r\n", encoding="utf-16")
    added = accounts(
        "add", "ana", "--name", "Ana N", "--ssh-key", tmp_path / "id.pub", "--ssh-key", "-", stdin=KEY
    )
    assert added == "ana: added (role user, uid 70004, 1 ssh key)\n"
    assert ["ana", "70004", "user", "-", "-", "no", "1", "-", "Ana", "N"] in map(
        str.split, accounts("list").splitlines()
    )
    assert json.loads(accounts("set", "ana", "--no-ssh-keys", "--json"))["ssh_keys"] == []
    assert accounts("remove", "ana", "--dry-run") == "ana would be removed. Its files stay.\n"
    assert accounts("remove", "ana") == "ana is removed. Its files stay.\n"
    assert "ana" not in accounts("list")


def test_a_private_key_is_never_sent(api, llmgw):
    result = llmgw(
        "ctl", "accounts", "add", "ana", "--ssh-key", "-", stdin="-----BEGIN RSA PRIVATE KEY-----\n"
    )
    assert (result.returncode, api.bodies) == (2, [])
    assert "standard input holds a private key" in result.stderr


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
    assert llmgw("ctl", "accounts", "sign-out", "uma", env=served).stdout == "1 session of uma is ended.\n"
    llmgw("ctl", "tokens", "revoke", "my/laptop", "--account", "uma", env=served)
    assert "was revoked" in llmgw("ctl", "whoami", env=own).stderr


def test_a_bad_name_for_a_group_is_not_blamed_on_a_flag(api, llmgw):
    result = llmgw("ctl", "groups", "set", "(idle)")
    assert result.returncode == 2 and result.stderr.startswith("llmgw: GROUP: '(idle)' is in brackets")
