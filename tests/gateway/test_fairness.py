"""One key cannot starve another."""

import itertools
import select
from contextlib import ExitStack

import pytest

from tests.gateway.harness import KEY, Gateway, route
from tests.gateway.scripted import Script, Whole, chunk
from tests.gateway.test_faults import request
from tests.runner.harness import Site
from tests.support.waiting import until

OTHER = "sk-another-key"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("fairness")) as site, Gateway(site) as gateway:
        gateway.agent_api.start()
        yield gateway.start(body=2 * 2**20, all_bodies=0, stalled_in_the_way=0.2)


@pytest.fixture
def script(gateway):
    script = Script(gateway.site)
    yield script
    script.close()


def ask(gateway, key, size=0):
    body, headers = {"model": "chat", "pad": "x" * size}, {"authorization": f"Bearer {key}"}
    return gateway.http.post("/v1/chat/completions", json=body, headers=headers).status_code


@pytest.mark.parametrize(("size", "count"), [(2_000_000, 6), (100_000, 100), (0, 600)])
def test_unfinished_uploads_of_any_size_are_bounded_and_keep_out_only_their_own_key(
    gateway, script, size, count
):
    gateway.serve(route("chat", script.backend()), keys=(KEY, OTHER))
    with ExitStack() as stack:
        answered = select.poll()
        for _ in range(count):
            answered.register(stack.enter_context(gateway.raw(request(pad="x" * size)[:-1])), select.POLLIN)
        until(lambda: answered.poll(0), "a refusal")
        until(lambda: ask(gateway, KEY, 2_000_000) == 503)
        assert (ask(gateway, OTHER), ask(gateway, OTHER, 2_000_000)) == (200, 200)
    until(lambda: ask(gateway, KEY, 2_000_000) == 200)


def test_a_client_that_stops_reading_gives_its_slot_to_another_key_but_not_to_its_own(gateway, script):
    gateway.serve(route("chat", script.backend(slots=1)), keys=(KEY, OTHER))
    script.answers.append(itertools.repeat(chunk("x" * 100_000)))
    with gateway.raw(request(stream=True)):
        until(lambda: script.seen)
        with gateway.raw(request()) as own:
            own.settimeout(2.5)
            with pytest.raises(TimeoutError):
                own.recv(12)
        assert ask(gateway, OTHER) == 200
        until(lambda: script.seen[0].left)
    assert not script.probed


def test_it_also_gives_way_where_the_queue_is_the_endpoints_own(gateway, script):
    def after_the_first():
        until(lambda: script.seen[0].left)
        yield Whole({"choices": [{}]})

    gateway.serve(route("chat", script.backend()), keys=(KEY, OTHER))
    script.answers += [itertools.repeat(chunk("x" * 100_000)), after_the_first()]
    with gateway.raw(request(stream=True)):
        until(lambda: script.seen)
        assert ask(gateway, OTHER) == 200
