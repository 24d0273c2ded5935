import http.client
import signal

import pytest

from llmgw.proto.runner import LOCK_FILE, RETRY_HEADER
from llmgw.util.files import in_use
from tests.runner.harness import alive

HELD = {"stream": True, "fake": {"gate": "go"}}


def test_sigterm_finishes_open_streams_refuses_new_ones_and_leaves_nothing(site):
    runner = site.ready(flags=["--worker", "--ignore-term", "1"])
    pids = [runner.status.pid, int((runner.folder / "worker.pid").read_text())]
    stream = runner.ask(body=HELD)
    runner.process.terminate()
    runner.reaches("stopping")
    refused = runner.ask(body={})
    assert (refused.status, refused.getheader(RETRY_HEADER)) == (503, "1")
    (runner.folder / "go").touch()
    assert stream.read().endswith(b"data: [DONE]\n\n")
    assert runner.process.wait(30) == 0
    assert (runner.status.state, runner.status.exit_code) == ("stopped", 0)
    assert not any(map(alive, pids))
    assert not in_use(runner.folder / LOCK_FILE)


def test_sigterm_waits_for_a_reader_that_is_behind(site):
    runner = site.ready()
    answer = runner.ask(body={"stream": True, "fake": {"tokens": 300, "pad": 10_000}})
    runner.process.terminate()
    runner.reaches("stopping")
    assert answer.read().endswith(b"data: [DONE]\n\n")
    assert runner.process.wait(30) == 0


@pytest.mark.parametrize(("how", "patience", "deaf"), [(signal.SIGTERM, 0.1, "0"), (signal.SIGINT, 600, "9")])
def test_a_stream_that_outlasts_the_wait_is_visibly_cut(site, how, patience, deaf):
    runner = site.ready(finish_streams=patience, flags=["--ignore-term", deaf])
    engine = runner.status.pid
    stream = runner.ask(body=HELD)
    runner.process.send_signal(how)
    with pytest.raises((http.client.IncompleteRead, OSError)):
        stream.read()
    assert runner.process.wait(30) == 0
    assert runner.status.state == "stopped"
    assert not alive(engine)


@pytest.mark.parametrize(("file", "state"), [("loading", "loading"), ("crash", "backoff")])
def test_it_stops_from_other_states_too(site, file, state):
    runner = site.prepare(files=[file], backoff=600).start()
    runner.reaches(state)
    runner.process.terminate()
    assert runner.process.wait(30) == 0
    assert (runner.status.state, runner.status.pid) == ("stopped", None)
