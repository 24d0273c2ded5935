"""Tables on a real terminal, from the real admin application over a room where much is broken."""

import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios
from collections import Counter
from contextlib import suppress
from itertools import takewhile

import pytest
from rich.cells import cell_len

from llmgw.config.server import ServerConfig
from llmgw.server.state import open_state
from tests.dashboard import seed
from tests.dashboard.browser import served
from tests.support.admin import Listener, app_for

LONG = " and then a long story of what went wrong" * 5 + " 故障" * 30 + " /var/" + "x" * 130
COMMON = "Unless a row says otherwise:"
COMMANDS = ["nodes", "models", "replicas", "operations", "slurm status", "facility", "headroom", "keys list"]


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    cluster = open_state(ServerConfig(state_dir=folder / "s", cache_dir=folder / "c", **seed.settings(4)))
    seed.fill(Listener(cluster).with_accounts().cluster, 4, minutes=1)
    with cluster.store.writing() as db:
        for table, column in (("claims", "reason"), ("holds", "reason"), ("operations", "step")):
            db.exec_driver_sql(f"UPDATE {table} SET {column} = {column} || ? WHERE {column} != ''", (LONG,))
    with served(app_for(cluster)) as address:
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        token = cluster.config.admin_token_file.read_text()
        env |= {"LLMGW_ADMIN": address, "LLMGW_ADMIN_TOKEN": token, "PYTHONUTF8": "1"}
        yield lambda command, columns=None: run(command, env, columns)
    cluster.store.close()


def run(command, env, columns):
    """On a terminal of that width, or with none into a pipe."""
    ours, theirs = pty.openpty() if columns else os.pipe()
    if columns:
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    arguments, written = [sys.executable, "-m", "llmgw", "ctl", *command.split()], b""
    with subprocess.Popen(arguments, env=env, stdout=theirs) as process:
        os.close(theirs)
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as output:
            while chunk := output.read(65536):
                written += chunk
    assert process.returncode == 0
    return written.decode().splitlines()


def table_in(lines):
    """From its header to the first blank line."""
    start = next(number for number, line in enumerate(lines) if line.isupper())
    return lines[start : [*lines, ""].index("", start)]


def rows_of(table):
    """Each with the lines under it."""
    rows = []
    for line in table[1:]:
        if line.startswith(" "):
            rows[-1] += line
        else:
            rows.append(line)
    return rows


def letters(text):
    """But for the digits and units of ages, which move on between two runs."""
    return Counter(letter for letter in text if letter not in " -0123456789.ms")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_table_fits_its_terminal_and_loses_nothing(ctl, command):
    piped = table_in(ctl(command))[1:]
    assert piped and not any(line.startswith(" ") for line in piped)
    for columns in (80, 120):
        shown = ctl(command, columns)
        table = table_in(shown)
        common = shown[shown.index(COMMON) + 1 :] if COMMON in shown else []
        common = list(takewhile(lambda line: line.startswith(" "), common))
        assert max(map(cell_len, table + common)) <= columns
        for row, whole in zip(rows_of(table), piped, strict=True):
            assert row.split()[0] == whole.split()[0]
            assert not letters(whole) - letters(row + "".join(common))


def test_what_most_rows_share_is_said_once_and_a_row_that_differs_says_so(ctl):
    shown = ctl("nodes", 80)
    rows = {row.split()[0]: row for row in rows_of(table_in(shown))}
    assert rows["gpu001"] in shown and "rack:r1" in rows["gpu001"]
    assert "engines: llamacpp (installing)" in rows["gpu002"]
    assert "engines: llamacpp, vllm" in " ".join(" ".join(shown[shown.index(COMMON) :]).split())


def test_a_terminal_that_is_wide_enough_gets_what_a_pipe_does(ctl):
    assert ctl("models", 2000) == ctl("models")


def test_the_nodes_table_tells_a_lent_node_from_a_sick_or_a_held_one(ctl):
    states = dict(row.split()[:2] for row in rows_of(table_in(ctl("nodes", 80))))
    assert [states[id] for id in ("gpu001", "gpu004", "gpu007", "gpu009", "gpu014", "gpu032")] == [
        *("ready", "lost", "draining", "held", "unhealthy", "lent")
    ]
