import pytest

from llmgw.cli.local_config import settle
from llmgw.util.errors import BadInput


def test_up_keeps_the_operators_file_and_adds_what_keeps_it_on_loopback(tmp_path):
    (file := tmp_path / "server.yaml").write_text("# mine\nlisten: 127.0.0.1:1  # keep")
    config, content = settle(file, {})
    assert content.startswith(file.read_bytes())
    assert (config.listen, config.agent_listen, config.state_dir) == (
        "127.0.0.1:1",
        "127.0.0.1:7443",
        tmp_path,
    )


def test_a_flag_wins_over_the_file(tmp_path):
    (file := tmp_path / "server.yaml").write_text("listen: 127.0.0.1:1\ndebug_pprof: true\n")
    config, _ = settle(file, {"listen": "127.0.0.1:2"})
    assert (config.listen, config.debug_pprof) == ("127.0.0.1:2", True)


def test_a_misspelt_key_is_reported_at_its_own_line(tmp_path):
    (file := tmp_path / "server.yaml").write_text("\nlisen: 127.0.0.1:1\n")
    with pytest.raises(BadInput, match=r"server.yaml.*2.*listen"):
        settle(file, {})


def test_a_folder_that_is_moved_keeps_its_own_state(tmp_path):
    _, content = settle(tmp_path / "old" / "server.yaml", {})
    (tmp_path / "server.yaml").write_bytes(content)
    assert settle(tmp_path / "server.yaml", {})[0].state_dir == tmp_path
