import os
import time

from llmgw.agent.failed_logs import FailedLogs
from llmgw.host import clock
from llmgw.host.clock import MOST_JUMPS, Reading, Timeline

DAY = 86400.0
START = 1.8e9


def lived(*steps):
    """Each step is the time that passes, and how far the clock is wrong afterwards."""
    timeline, uptime = Timeline(last=Reading(wall=START, boot="a")), 0.0
    for passes, wrong_by in steps:
        uptime += passes
        timeline = timeline.advanced(Reading(wall=START + uptime + wrong_by, uptime=uptime, boot="a"))
    return timeline


def test_on_a_sound_clock_age_is_what_the_clock_says():
    assert lived((10, 0), (30 * DAY, 5)).before(7 * DAY) == START + 23 * DAY + 15


def test_a_jump_ahead_ages_nothing_and_only_time_that_passes_does():
    assert lived((10, 700 * DAY)).before(7 * DAY) == START + 10 - 7 * DAY
    assert lived((10, 700 * DAY), (6 * DAY, 700 * DAY)).before(7 * DAY) == START + 10 - DAY
    assert lived((10, 700 * DAY), (8 * DAY, 700 * DAY)).before(7 * DAY) == START + 10 + 701 * DAY
    assert lived((10, 700 * DAY), (60, 0)).before(7 * DAY) == START + 70 - 7 * DAY


def test_what_was_dated_by_a_clock_that_was_behind_is_kept_for_its_full_time():
    assert lived((10, -700 * DAY), (60, 0), (6 * DAY, 0)).before(7 * DAY) <= START + 10 - 700 * DAY
    assert lived((10, -700 * DAY), (60, 0), (8 * DAY, 0)).before(7 * DAY) == START + 70 + DAY


def test_a_reboot_is_believed_only_if_it_was_short():
    def woke(after):
        return lived((10, 0)).advanced(Reading(wall=START + 10 + after, uptime=30, boot="b")).before(DAY)

    assert woke(100) == START + 110 - DAY
    assert woke(700 * DAY) == START + 10 - DAY


def test_only_a_jump_back_that_undoes_one_ahead_is_a_correction():
    assert lived((10, 20 * DAY)).is_undone_by(-20 * DAY)
    assert not lived((10, 0)).is_undone_by(-20 * DAY)
    assert not lived((10, 3600)).is_undone_by(-20 * DAY)


def test_a_clock_that_keeps_jumping_fills_no_store_and_ages_nothing():
    timeline = lived(*[(1, number * DAY) for number in range(1, 300)])
    assert len(timeline.jumps) == MOST_JUMPS
    assert timeline.before(7 * DAY) <= START + 299 - 7 * DAY


def test_a_node_keeps_failed_replicas_logs_through_a_jump(tmp_path, monkeypatch):
    (tmp_path / "failed").mkdir()
    for name, age in (("new", DAY), ("old", 8 * DAY)):
        (file := tmp_path / "failed" / name).touch()
        os.utime(file, (time.time() - age,) * 2)
    FailedLogs(tmp_path).tidy()
    sound = clock.read()
    monkeypatch.setattr(clock, "read", lambda: sound.model_copy(update={"wall": sound.wall + 700 * DAY}))
    FailedLogs(tmp_path).tidy()
    assert [file.name for file in (tmp_path / "failed").iterdir()] == ["new"]
