"""`node roll` and a node's details, against a real admin listener. No workflow runs, so no script does."""

import pytest

from llmgw.cli.node_roll import read_script
from llmgw.proto.actions.rolls import ROLL_NODES
from llmgw.proto.reports import FEATURES, Gpu
from llmgw.store import rolls, scripts
from llmgw.util.errors import BadInput
from tests.support.stored import add_node

TEXT = "#!/bin/sh\necho é\n"
WINDOWS = TEXT.replace("\n", "\r\n")


def parsed(file):
    return ROLL_NODES.parse({"all": True, "run": read_script(file, "--run")}, as_flags=True).run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_script_from_windows_is_the_same_script(tmp_path, encoding):
    (file := tmp_path / "update.sh").write_bytes(WINDOWS.encode(encoding))
    assert parsed(file).text == TEXT


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot be read: No such file"),
        (b" \r\n", "--run: the script is empty"),
        (WINDOWS.encode("cp1252"), "line 2 of .* is not UTF-8"),
        (b"\x7fELF\x02\x01\x01\0\0", "--run: the script is not text"),
        (b"#" * 300_000, "up to 256"),
        (b"#" * 2_000_000, "up to 256"),
    ],
    ids=["missing", "empty", "ANSI", "binary", "large", "huge"],
)
def test_a_file_that_is_no_script_is_refused_with_the_cause(tmp_path, content, words):
    if content:
        (tmp_path / "update.sh").write_bytes(content)
    with pytest.raises(BadInput, match=words):
        parsed(tmp_path / "update.sh")


def test_a_dry_run_a_start_and_a_nodes_details(llmgw, served, state, tmp_path):
    gpus = [Gpu(index=0, uuid="GPU-1", name="H100")]
    with state.store.writing() as db:
        versions = {"kernel": "6.1.0-40", "driver_version": "580.65"}
        add_node(db, "n1", own_unit=True, features=FEATURES, gpus=gpus, **versions)
        add_node(db, "head", own_unit=True, features=FEATURES, services=["server"])
    (file := tmp_path / "update.sh").write_text(TEXT)
    command = ("node", "roll", "--all", "--run", file, "--reboot")
    shown = " ".join(llmgw(*command, "--dry-run", env=served).stdout.split())
    assert "Would roll update.sh and a reboot over 1 node" in shown and "head is left out" in shown
    assert "n1 - would be rolled - 6.1.0-40 580.65" in shown
    assert "n1 is left out: --exclude" in llmgw(*command, "--exclude", "n[1]", env=served).stderr
    assert "Follow it with" in llmgw(*command, "--no-wait", env=served).stderr
    with state.store.reading() as db:
        assert scripts.text_of(db, rolls.under_way(db).work.script.sha256) == TEXT
    shown = " ".join(llmgw("ctl", "nodes", "n1", env=served).stdout.split())
    assert "Kernel 6.1.0-40 Driver 580.65" in shown and "GPU 0 H100, GPU-1" in shown


@pytest.mark.parametrize(
    "words", [("roll", "--all", "--run"), ("upgrade", "--all", "--releases"), ("add", "n1", "--identity")]
)
def test_a_path_under_an_unknown_users_home_is_refused(llmgw, words):
    result = llmgw("node", *words, "~nobody-here/file")
    assert (result.returncode, "names no home directory" in result.stderr) == (2, True)
