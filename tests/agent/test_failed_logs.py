import os
import time

from llmgw.agent.failed_logs import KEPT_FOR, MOST_LOGS, FailedLogs
from llmgw.agent.storage import Storage


def test_a_whole_log_is_kept_in_private(tmp_path):
    (tmp_path / "engine.log.1").write_text("older\n")
    (tmp_path / "engine.log").write_text("newer\n")
    assert FailedLogs(tmp_path).keep("r1", tmp_path) == b"older\nnewer\n"
    kept = tmp_path / "failed/r1.log"
    assert kept.read_text() == "older\nnewer\n"
    assert not (kept.stat().st_mode | kept.parent.stat().st_mode) & 0o077


def test_only_the_newest_stay_and_not_for_ever(tmp_path):
    (tmp_path / "engine.log").write_text("text")
    for number in range(MOST_LOGS + 2):
        FailedLogs(tmp_path).keep(f"r{number}", tmp_path)
        os.utime(tmp_path / f"failed/r{number}.log", (0, time.time() - 100 + number))
    os.utime(tmp_path / "failed/r5.log", (0, time.time() - KEPT_FOR - 1))
    Storage(tmp_path, None).tidy()
    left = {path.stem for path in (tmp_path / "failed").iterdir()}
    assert left == {f"r{number}" for number in range(2, MOST_LOGS + 2)} - {"r5"}
