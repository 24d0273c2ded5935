"""`ctl get` and `ctl apply` with a cluster file, against a real admin listener."""

import os
import pty

import pytest

FILE = """\
models:
- name: far
  endpoints:
  - http://127.0.0.1:1/v1
  api_key: hush
labels: {}
power_budgets:
  rack:r1: 20 kW
"""


@pytest.fixture
def ctl(llmgw, served):
    return lambda *words, **more: llmgw("ctl", *words, env=served, **more)


def test_what_get_prints_goes_back_unless_it_is_cut_short(ctl):
    assert ctl("apply", "-f", "-", "--no-wait", stdin=FILE).stdout.startswith("Added 2, changed 0")
    printed = ctl("get").stdout
    assert FILE.replace("hush", "(unchanged)") in printed
    again = ctl("apply", "-f", "-", "--prune", stdin=printed)
    assert (again.returncode, again.stdout) == (0, "Nothing changes.\n")
    for text, words in ((printed[: printed.index("- login: uma")], "cut short"), ("models:\n", "is empty")):
        refused = ctl("apply", "-f", "-", "--prune", "--yes", stdin=text)
        assert refused.returncode == 2 and words in refused.stderr


def test_prune_asks_on_a_terminal_and_otherwise_needs_yes(ctl, start, served, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text("accounts: []\n")
    unasked = ctl("apply", "-f", path, "--prune", stdin="y\n")
    assert unasked.returncode == 1 and "- account uma" in unasked.stderr and "--yes" in unasked.stderr
    keyboard, terminal = pty.openpty()
    process = start("ctl", "apply", "-f", path, "--prune", env=served, stdin=terminal)
    os.write(keyboard, b"y\n")
    out, err = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert "Remove 4 items?" in err and "Added 0, changed 0 and removed 4." in out
