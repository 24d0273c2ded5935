"""The fault suite's short run. It is a process of its own, since it takes a mount namespace."""

import subprocess
import sys

import pytest

from tests.chaos.faults import KINDS
from tests.chaos.invariants import ALL
from tests.chaos.lasting import LASTING
from tests.support import host_root
from tests.support.places import CHECKOUT

pytestmark = [pytest.mark.real, pytest.mark.timeout(1500)]


def counts_of_a_run(folder, *flags):
    """It has breached no invariant, and every checker has noticed sabotage."""
    if reason := host_root.obstacle():
        pytest.skip(reason)
    command = [sys.executable, "-m", "tests.chaos", "--seed", "1", "--out", folder, *flags]
    with subprocess.Popen(command, cwd=CHECKOUT) as run:
        try:
            assert run.wait() == 0
        finally:
            # Not a kill, which would leave its servers behind.
            run.terminate()
    counts = (folder / "counts.md").read_text().lower()
    rows = {
        line.split("|")[1].strip(): line.split("|")[-2].strip() for line in counts.splitlines() if "|" in line
    }
    assert [rows[invariant.lower()] for invariant in ALL] == ["0"] * len(ALL)
    return rows


@pytest.mark.long
def test_every_kind_of_fault_breaks_no_invariant_and_every_checker_notices_sabotage(tmp_path):
    flags = "--faults", str(len(KINDS)), "--brief", "--together", "6", "--lasting", "replacement"
    rows = counts_of_a_run(tmp_path / "run", *flags, "--during", "drain", "hold", "lend", "rollout")
    assert all(int(rows[kind.lower()]) > 0 for kind in (*KINDS, "lasting fault: replacement"))


@pytest.mark.long
def test_a_roll_runs_its_script_once_through_every_kind_of_fault(tmp_path):
    rows = counts_of_a_run(
        tmp_path / "run", "--faults", str(len(KINDS)), "--brief", "--during", "roll", "--lasting"
    )
    assert all(int(rows[kind.lower()]) > 0 for kind in KINDS)


@pytest.mark.long
def test_no_fault_that_lasts_stops_a_healthy_replica_or_a_job(tmp_path):
    rows = counts_of_a_run(tmp_path / "run", "--faults", "0")
    assert [rows[f"lasting fault: {kind}"] for kind in LASTING] == ["1"] * len(LASTING)
