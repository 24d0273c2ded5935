from contextlib import nullcontext

import pytest

from llmgw.artifacts.cache import Cache
from llmgw.config.server import ServerConfig
from llmgw.server import main
from llmgw.server.embedded import process
from llmgw.util.errors import Refused
from tests.support.cluster import free_port


def test_where_no_port_can_be_closed_the_server_refuses_unless_loopback_is_accepted(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(process, "_allows", lambda mode: False)
    with pytest.raises(Refused, match="temporal_on_loopback"):
        process.EmbeddedTemporal(tmp_path, loopback_accepted=False)
    process.EmbeddedTemporal(tmp_path, loopback_accepted=True)
    assert "any local user" in caplog.text


def test_going_back_to_an_earlier_temporal_never_finds_its_stale_workflows(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "_allows", lambda mode: True)
    own = [f"temporal-{process.VERSION}.db{end}" for end in ("", "-wal")]
    for name in (*own, "temporal-0.9.db", "temporal-0.9.db-wal", "temporal.log"):
        (tmp_path / name).touch()
    assert process.EmbeddedTemporal(tmp_path, loopback_accepted=False).own_database() == tmp_path / own[0]
    assert {file.name for file in tmp_path.iterdir()} == {*own, "temporal.log"}


def test_nor_does_going_back_from_a_temporal_of_your_own(tmp_path, monkeypatch):
    (stale := tmp_path / "temporal" / f"temporal-{process.VERSION}.db").parent.mkdir()
    stale.touch()
    listeners = {key: f"127.0.0.1:{free_port()}" for key in ("admin_listen", "agent_listen")}
    config = ServerConfig(state_dir=tmp_path, temporal={"address": "127.0.0.1:1"}, **listeners)
    monkeypatch.setattr("llmgw.server.app.serve", lambda _, admin, *rest: admin.close() or 1 / 0)
    monkeypatch.setattr(main, "freeze_imports", nullcontext)
    with pytest.raises(ZeroDivisionError):
        main.run(config)
    assert not stale.exists()


@pytest.mark.real
def test_the_pinned_temporal_knows_every_setting_since_it_ignores_a_wrong_name(shared_cache):
    program = process.fetch(Cache(shared_cache), lambda _: None).read_bytes()
    assert [name for name in process._SETTINGS if name.encode() not in program] == []
