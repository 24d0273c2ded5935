"""A coding agent's turns stay on the replica that has their cache."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway import claude_code_replay
from tests.gateway.harness import route
from tests.gateway.test_translating import completion
from tests.support.waiting import until

SESSIONS, LATER_TURNS = 6, 7


def moved_turns(gateway, script, engine, block):
    """How many later turns went to another backend than their first. `block` opens the changing text."""
    gateway.serve(route("coder", *(script.backend(engine) for _ in range(3))))
    sessions = [claude_code_replay.Session("coder", f"What is in {n}.txt?") for n in range(SESSIONS)]

    def backend_of(session):
        request = session.request(stream=False)
        billing = request["system"][0]
        billing["text"] = f"{block}: cch={chance.getrandbits(20):05x};"
        answer = gateway.http.post(claude_code_replay.PATH, json=request)
        return answer.raise_for_status().headers["x-llmgw-replica"]

    # They begin side by side. One after the other, they would all follow their shared start to one backend.
    chance, all_asked = random.Random(1), threading.Event()
    script.answers += [[all_asked, completion()]] * SESSIONS + [[completion()]] * SESSIONS * LATER_TURNS
    with ThreadPoolExecutor(SESSIONS) as pool:
        first = pool.map(backend_of, sessions)
        until(lambda: len(script.seen) == SESSIONS, "the first turns")
        all_asked.set()
        homes = dict(zip(sessions, first, strict=True))
    assert len(set(homes.values())) == 3
    moved = 0
    for turn in range(LATER_TURNS):
        for session in chance.sample(sessions, SESSIONS):
            session.answered([claude_code_replay.use(f"toolu_{turn}", "Bash", command="ls")])
            session.say([claude_code_replay.result(f"toolu_{turn}", "notes.txt\n" * 20)])
            moved += backend_of(session) != homes[session]
    return moved


@pytest.mark.parametrize("engine", ["vllm", None], ids=["translated", "relayed"])
def test_no_turn_of_claude_code_leaves_its_backend(gateway, script, engine):
    assert moved_turns(gateway, script, engine, "x-anthropic-billing-header") == 0


def test_turns_do_leave_when_what_changes_is_in_the_prompt(gateway, script):
    assert moved_turns(gateway, script, "vllm", "x-some-other-header") >= 2 * LATER_TURNS
