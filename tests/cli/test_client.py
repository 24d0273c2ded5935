import socket

import pytest

from llmgw.cli import client
from llmgw.cli import config as files
from llmgw.config.server import ServerConfig
from llmgw.proto.address import Address
from llmgw.util.errors import BadInput, Refused
from tests.cli.conftest import TOKEN
from tests.gateway.harness import localhost_certificate


@pytest.fixture
def closed_address():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_the_quick_defaults_are_those_of_the_server():
    assert {key: str(getattr(ServerConfig(), key)) for key in client.DEFAULTS} == client.DEFAULTS


def test_the_config_is_the_flag_then_the_variable_then_the_system_then_the_last_up(tmp_path, monkeypatch):
    system, last = tmp_path / "system.yaml", tmp_path / "last.yaml"
    monkeypatch.setattr(files, "SYSTEM_CONFIG", system)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    monkeypatch.delenv("LLMGW_CONFIG", raising=False)
    files.remember_up(last)
    assert files.find_config(None) is None
    assert files.load_config(None) == ServerConfig()
    last.touch()
    assert files.find_config(None) == last
    system.touch()
    assert files.find_config(None) == system
    monkeypatch.setenv("LLMGW_CONFIG", str(tmp_path / "named.yaml"))
    assert files.find_config(last) == last
    with pytest.raises(BadInput, match=r"named\.yaml does not exist"):
        files.load_config(None)


def test_a_user_with_a_token_who_may_not_read_the_config_is_not_sent_to_sudo(tmp_path, monkeypatch):
    (config := tmp_path / "server.yaml").touch()
    monkeypatch.setenv("LLMGW_ADMIN_TOKEN", "llmgw-pat-mine")
    monkeypatch.delenv("LLMGW_ADMIN", raising=False)
    # Root may read any file.
    monkeypatch.setattr(client.os, "access", lambda _, mode: mode != client.os.R_OK)
    with pytest.raises(BadInput, match="name the server with --admin or LLMGW_ADMIN"):
        client.connect(config)
    assert client.connect(config, "127.0.0.1:81").base_url == "http://127.0.0.1:81"


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("0.0.0.0:81", "http://127.0.0.1:81"),
        ("[::1]", "http://[::1]:9090"),
        ("https://localhost/gw/api/v1/", "https://localhost:443/gw"),
    ],
)
def test_an_address_may_be_a_url_or_a_host_and_port(given, url):
    assert client.Admin(given, "token").base_url == url


@pytest.mark.parametrize("given", ["ftp://localhost", "localhost:99999", "http://me:pw@localhost", "a b"])
def test_any_other_address_is_refused(given):
    with pytest.raises(BadInput, match="host:port"):
        client.Admin(given, "token")


@pytest.mark.parametrize("position", [1, 2, 3])
def test_flags_stand_anywhere_after_ctl_and_beat_variables(api, llmgw, tmp_path, closed_address, position):
    api.on("GET /keys", [])
    (tmp_path / "token").write_text(api.token + "\r\n", encoding="utf-8-sig")
    words = ["ctl", "keys", "list", "--json"]
    words[position:position] = ["--admin", api.address, "--token-file", tmp_path / "token"]
    assert llmgw(*words, env={"LLMGW_ADMIN": closed_address, "LLMGW_ADMIN_TOKEN": "stale"}).stdout == "[]\n"


def test_proxy_variables_are_not_followed(api, llmgw, config, closed_address):
    api.on("GET /nodes", [])
    env = dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), f"http://{closed_address}")
    env |= {"no_proxy": "", "NO_PROXY": "", "LLMGW_CONFIG": "missing.yaml"}
    assert llmgw("ctl", "--config", config, "nodes", "--json", env=env).stdout == "[]\n"


@pytest.mark.parametrize("env", [{}, {"LLMGW_ADMIN_TOKEN": "stale-secret"}], ids=["missing", "refused"])
def test_a_token_that_fails_names_the_three_ways_to_give_one(llmgw, config, env):
    (config.parent / "state" / "admin.token").unlink()
    result = llmgw("ctl", "nodes", env=env)
    assert result.returncode == 1
    assert all(way in result.stderr for way in ("--token-file", "LLMGW_ADMIN_TOKEN", "admin.token"))
    assert "stale-secret" not in result.stderr


def test_a_server_that_is_not_running_says_how_to_start_one(llmgw, closed_address):
    result = llmgw("ctl", "operations", "x", "--admin", closed_address)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "`llmgw up`" in result.stderr


def test_a_misspelt_config_is_blamed_when_the_server_is_not_found(llmgw, config, closed_address):
    config.write_text(f"state_dir: state\nadmin_listen: {closed_address}\nadmin_remot: true\n")
    result = llmgw("ctl", "nodes")
    assert result.returncode == 2
    assert "line 3: unknown key `admin_remot`" in result.stderr


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        ((400, {"error": "bad"}), 2, "llmgw: bad\n"),
        ((404, {"error": "gone"}), 1, "llmgw: gone\n"),
        ((500, "oops"), 1, "server's log"),
        ((404, {"error": {}}), 1, "not the gateway's"),
        (None, 1, "may have taken effect"),
    ],
)
def test_a_failed_request_is_one_line_and_an_exit_status(api, llmgw, answer, status, words):
    api.on("POST /scale?explain=true", answer)
    result = llmgw("ctl", "scale", "chat", "2")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert words in result.stderr


def test_with_an_authority_named_no_token_goes_out_in_plain_http(api, monkeypatch, tmp_path):
    api.on("GET /ca", {})
    # As if it were another machine.
    monkeypatch.setattr(Address, "is_loopback", False)
    monkeypatch.delenv("LLMGW_CA", raising=False)
    assert client.Admin(api.address, TOKEN).get("/ca") == {}
    monkeypatch.setenv("LLMGW_CA", str(localhost_certificate(tmp_path)[1]))
    with pytest.raises(Refused, match="does not speak HTTPS"):
        client.Admin(api.address, TOKEN).get("/ca")
