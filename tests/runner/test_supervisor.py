import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from llmgw.proto.runner import (
    ENGINE_SOCKET,
    LOCK_FILE,
    LOG_FILE,
    RETRY_HEADER,
    SPEC_FILE,
    STATUS_PATH,
    RunnerStatus,
)
from llmgw.util.files import in_use
from tests.runner.harness import alive
from tests.support.waiting import until


def worker_of(runner):
    return int((runner.folder / "worker.pid").read_text())


def live_status(runner):
    return RunnerStatus.model_validate_json(runner.ask(STATUS_PATH).read())


def test_it_is_ready_only_once_the_engine_is_healthy_however_long_its_folders_path(site):
    runner = site.prepare(files=["loading"], folder=site.folder / ("deep " * 40) / "r1").start()
    until((runner.folder / ENGINE_SOCKET).exists)
    refused = runner.ask(body={})
    assert (refused.status, refused.getheader(RETRY_HEADER)) == (503, "1")
    assert live_status(runner).state == "loading"
    (runner.folder / "loading").unlink()
    status = runner.reaches("ready")
    assert runner.ask(body={}).status == 200
    assert os.getpgid(status.pid) == status.pid
    assert psutil.Process(status.pid).create_time() == pytest.approx(status.started, abs=1.5)
    assert (runner.folder / ENGINE_SOCKET).stat().st_mode & 0o077 == 0
    assert (runner.folder / LOG_FILE).read_text() == "fake engine: starting\n"


def test_a_crashed_engine_is_restarted_and_its_workers_are_killed(site):
    runner = site.ready(flags=["--worker"])
    first, worker = runner.status.pid, worker_of(runner)
    os.kill(first, signal.SIGKILL)
    status = runner.reaches("ready", restarts=1)
    assert status.pid != first
    assert status.exit_code == -9
    assert not alive(worker)
    assert runner.ask(body={}).status == 200


def test_an_engine_that_keeps_crashing_ends_failed_with_its_code_and_last_words(site):
    runner = site.prepare(files=["crash"], max_crashes=3).start()
    status = runner.reaches("failed")
    assert (status.exit_code, status.restarts, status.pid) == (3, 2, None)
    assert status.log_tail == "fake engine: starting\nfake engine: out of memory\n"
    assert "again in 0.05 s" in runner.stderr
    assert "again in 0.1 s" in runner.stderr
    assert live_status(runner) == status


def test_crashes_are_forgotten_after_a_stable_run(site):
    runner = site.ready(max_crashes=2, stable_after=0)
    for restarts in (1, 2, 3):
        os.kill(runner.status.pid, signal.SIGKILL)
        runner.reaches("ready", restarts=restarts)


def test_an_engine_that_never_loads_is_killed_and_fails(site):
    runner = site.prepare(command=["/bin/sh", "-c", "echo $$; exec /bin/sleep 600"], load_timeout=0.5).start()
    status = runner.reaches("failed")
    assert "not ready within 0.5 s" in status.detail
    assert not alive(int(status.log_tail))


def test_a_missing_program_fails_by_name(site):
    assert "/no/such/engine" in site.prepare(command=["/no/such/engine"]).start().reaches("failed").detail


def test_a_successor_kills_the_engine_of_a_killed_runner_and_keeps_its_port(site):
    runner = site.ready(flags=["--worker"])
    before, worker = runner.status, worker_of(runner)
    runner.process.kill()
    runner.process.wait()
    assert not in_use(runner.folder / LOCK_FILE)
    assert alive(before.pid)
    assert runner.start().reaches("ready").port == before.port
    assert not alive(before.pid)
    assert not alive(worker)


def test_a_second_runner_is_refused_and_harms_nothing(site):
    runner = site.ready()
    before = runner.status
    second = subprocess.run(runner.command, capture_output=True, text=True)
    assert (second.returncode, "already runs" in second.stderr) == (1, True)
    assert in_use(runner.folder / LOCK_FILE)
    assert runner.status == before
    assert runner.ask(body={}).status == 200


def test_a_bad_spec_is_one_line_of_error(site):
    runner = site.prepare()
    (runner.folder / SPEC_FILE).write_text('{"replica": ')
    assert runner.start().process.wait(30) == 2
    assert "is not a runner's spec" in runner.stderr


def test_it_serves_and_restarts_while_no_file_can_grow_and_then_catches_up(site):
    runner = site.ready()
    process = psutil.Process(runner.process.pid)
    usual = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    assert runner.ask(body={"fake": {"then": "die"}}).status == 502
    until(lambda: (now := live_status(runner)).state == "ready" and now.restarts == 1)
    assert "dying on request" in live_status(runner).log_tail
    assert runner.ask(body={}).status == 200
    assert runner.status.restarts == 0
    process.rlimit(resource.RLIMIT_FSIZE, usual)
    runner.reaches("ready", restarts=1)


def test_it_imports_nothing_heavy():
    heavy = "{'grpc', 'cryptography', 'temporalio', 'sqlalchemy', 'uvicorn', 'httpx', 'yaml'}"
    program = f"import sys, llmgw.runner.__main__; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
