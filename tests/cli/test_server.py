import os
import re
import sys

import pytest
from typer.testing import CliRunner

from llmgw.cli.config import load_config
from llmgw.cli.local_config import settle
from llmgw.cli.main import app
from llmgw.config.server import ServerConfig
from llmgw.host import systemd
from llmgw.server import units
from llmgw.server.state import open_state
from llmgw.util.errors import BadInput, Refused


@pytest.fixture
def init(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path_factory.mktemp("cache")))
    # Should a refusal ever be missed, this machine's own services are still left alone.
    monkeypatch.setattr(units, "start", lambda *_: pytest.fail("it went on to start the services"))

    def init(*flags, config=tmp_path / "etc" / "server.yaml"):
        return CliRunner().invoke(
            app, ["server", "init", "--config", str(config), *flags], catch_exceptions=False
        )

    return init


@pytest.mark.parametrize(
    ("booted", "user", "words"),
    [(False, 0, "systemd does not run"), (True, 1000, "use sudo"), (True, 0, "sudo make install")],
)
def test_init_changes_nothing_where_the_services_cannot_run(init, tmp_path, monkeypatch, booted, user, words):
    monkeypatch.setattr(systemd, "booted", lambda: booted)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(sys, "base_prefix", "/home/someone/.pyenv")
    with pytest.raises(Refused, match=f"{words}.*--no-systemd"):
        init()
    assert not list(tmp_path.iterdir())


def test_a_line_break_never_reaches_a_unit_or_the_environment_file(init, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "check_machine", lambda: None)
    with pytest.raises(BadInput, match="cannot be written in a systemd unit"):
        init(config=tmp_path / "a\nUser=b" / "server.yaml")
    monkeypatch.setenv("HF_TOKEN", "secret\nPATH=x")
    with pytest.raises(BadInput, match="HF_TOKEN holds a line break") as refusal:
        init()
    assert "secret" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_init_without_systemd_keeps_what_exists(init, tmp_path):
    assert "llmgw server run --config" in init("--no-systemd").stderr
    folder = tmp_path / "etc"
    assert {path.name for path in folder.iterdir()} == {"server.yaml", "state"}
    with (folder / "server.yaml").open("a") as file:
        file.write("# Mine.\n")
    kept = [folder / "server.yaml", folder / "state/admin.token", folder / "state/gateway/pki/tls.crt"]
    before = [path.read_bytes() for path in kept]
    assert init("--no-systemd").exit_code == 0
    assert [path.read_bytes() for path in kept] == before


def test_a_new_file_says_cluster(init, tmp_path):
    assert "llmgw ctl ca" in init("--no-systemd").stderr
    assert load_config(tmp_path / "etc" / "server.yaml").gateway.tls == "cluster"


@pytest.mark.parametrize("flags", [(), ("--no-systemd",)])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("listen: 0.0.0.0:8080", "gateway: {tls: off}"),
        ("gateway: {tls: off}\nadmin_listen: 0.0.0.0:9090\nadmin_remote: true", "admin_tls: off"),
        ("gateway: {tls: {certificate: server.yaml, key: server.yaml}}", "not PEM. `gateway.tls`"),
        ("gateway: {tls: off}\nadmin_tls: {certificate: none, key: none}", "directory. `admin_tls`"),
    ],
)
def test_init_checks_tls_before_it_changes_anything(init, tmp_path, monkeypatch, flags, text, words):
    monkeypatch.setattr(units, "check_machine", lambda: None)
    (config := tmp_path / "server.yaml").write_text(f"state_dir: state\n{text}\n")
    with pytest.raises(BadInput, match=re.escape(words)):
        init(*flags, config=config)
    assert list(tmp_path.iterdir()) == [config]


def test_up_encrypts_a_new_listener_off_loopback_and_asks_about_an_earlier_one(tmp_path):
    file, flags = tmp_path / "server.yaml", {"listen": "0.0.0.0:8080"}
    assert settle(file, flags)[0].gateway.tls == "cluster"
    assert settle(file, {})[0].gateway.tls is None
    file.write_text("listen: 0.0.0.0:8080\n")
    with pytest.raises(BadInput, match="must state"):
        settle(file, flags)


def test_unset_variables_are_offered_as_comments():
    lines = units.environment_text({"no_proxy": "a,b", "HOME": "/root"}).splitlines()
    assert {"#HF_TOKEN=", "#HTTPS_PROXY="} <= set(lines)
    assert [line for line in lines if line and not line.startswith("#")] == ['NO_PROXY="a,b"']


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_root_follows_no_link_in_the_gateways_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path / "cache"))
    config, elsewhere = ServerConfig(state_dir=tmp_path / "state"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    config.gateway_dir.mkdir(parents=True)
    (config.gateway_dir / "pki").symlink_to(elsewhere)
    os.chown(config.gateway_dir, 12345, 12345)
    open_state(config).store.close()
    assert not list(elsewhere.iterdir())


@pytest.mark.parametrize(("command", "follows_up"), [("init", 0), ("join", 0), ("restore", 0), ("backup", 1)])
def test_help_offers_the_file_of_up_only_where_it_is_taken(llmgw, command, follows_up):
    assert llmgw("server", command, "--help").stdout.count("`up`") == follows_up
