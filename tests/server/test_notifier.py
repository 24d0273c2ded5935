"""Notifications, from the store's problems through Apprise to a receiver on loopback."""

import asyncio
import json
import logging
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import select, update

from llmgw.clients.notify import Receiver
from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.control.attention import checks
from llmgw.control.attention.problem import Problem
from llmgw.control.notify import news
from llmgw.server.notifier import Notifier
from llmgw.store import nodes
from llmgw.store.tables.notify import outbox
from llmgw.util.errors import BadInput
from tests.support.admin import Listener
from tests.support.stored import add_node

TOKEN = "s3cr3t-t0ken"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.set()
        self.server.open.wait()
        if self.server.status == 200:
            self.server.messages.append(message)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hooks():
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Hook) for _ in range(2)]
    for server in servers:
        server.messages, server.status, server.open, server.asked = (
            [],
            200,
            threading.Event(),
            threading.Event(),
        )
        server.url = f"json://127.0.0.1:{server.server_port}/{TOKEN}"
        server.open.set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.open.set()
        server.shutdown()
        server.server_close()


@pytest.fixture
def cluster(state, hooks):
    """Its three nodes have just gone silent."""
    with state.store.writing() as db:
        for id in ("n1", "n2", "n3"):
            add_node(db, id)
            nodes.set_presence(db, id, "unreachable")
    return replace(state, config=state.config.model_copy(update={"notify": [hook.url for hook in hooks]}))


async def watch(notifiers, *moments):
    start = time.time() - 1000
    for moment in moments:
        await asyncio.gather(*(each.look(start + moment) for each in notifiers))
    await asyncio.gather(*(each.deliver(id) for each in notifiers for id in each._receivers))


async def test_two_servers_tell_each_receiver_once_of_a_trouble_and_once_of_its_end(cluster, hooks):
    servers = [Notifier(cluster), Notifier(cluster)]
    await watch(servers, 0, 10, 20, 30)
    with cluster.store.writing() as db:
        for id in ("n1", "n2", "n3"):
            nodes.set_presence(db, id, "here")
    await watch([Notifier(cluster)], 40, 50, 60, 70)
    for hook in hooks:
        begun, ended = hook.messages
        assert (begun["title"], ended["title"], ended["type"]) == (
            "llmgw: n1, n2, n3: unreachable",
            "llmgw: ended: n1, n2, n3: unreachable",
            "success",
        )
        assert "Fix: " in begun["message"]


async def test_a_receiver_that_hangs_holds_up_no_other(cluster, hooks):
    hooks[0].open.clear()
    both = asyncio.create_task(watch([Notifier(cluster)], 0, 20))
    await asyncio.to_thread(hooks[0].asked.wait)
    while not hooks[1].messages:
        await asyncio.sleep(0.01)
    assert (hooks[0].messages, both.done()) == ([], False)
    hooks[0].open.set()
    await both


async def test_a_failing_receiver_is_tried_again_needs_attention_and_keeps_its_url_secret(
    cluster, hooks, caplog
):
    caplog.set_level(logging.DEBUG, "llmgw")
    hooks[0].status, notifier = 500, Notifier(cluster)

    async def retry():
        await cluster.store.write(lambda db: db.execute(update(outbox).values(due=0)))
        await watch([notifier])

    await watch([notifier], 0, 20)
    for _ in range(3):
        await retry()
    with cluster.store.reading() as db:
        (problem,) = (each for each in checks.listing(db, cluster) if each.kind == "notify_failing")
        assert TOKEN not in f"{db.execute(select(outbox)).all()} {problem} {caplog.text} {cluster.config!r}"
    assert (problem.names, "500" in problem.detail) == (["receiver 1 (json)"], True)
    hooks[0].status = 200
    await retry()
    assert [len(hook.messages) for hook in hooks] == [1, 1]


async def test_the_sample_says_which_receiver_failed(cluster, hooks):
    hooks[1].status = 403
    async with Listener(cluster).with_accounts().api("ada") as api:
        answer = await api.post("/notify/test")
    assert [each["error"] is None for each in answer.json()] == [True, False]
    assert ([message["title"] for message in hooks[0].messages], TOKEN in answer.text) == (
        ["llmgw: a sample"],
        False,
    )


@pytest.mark.parametrize(
    "value", [f"slack://{TOKEN}", f"[{TOKEN}]", f"[[slack://{TOKEN}]]", f"[a b://{TOKEN}]"]
)
def test_a_mistake_in_the_settings_does_not_quote_the_url(value):
    with pytest.raises(BadInput, match="notify") as raised:
        yamlfile.parse(f"notify: {value}".encode(), ServerConfig, name="server.yaml")
    assert TOKEN not in str(raised.value)


def test_a_url_that_apprise_cannot_use_is_refused():
    with pytest.raises(BadInput, match=r"cannot use receiver 2 \(slak\) under `notify`"):
        Receiver(2, f"slak://{TOKEN}").check()


def problem(*names, severity="warning", kind="node_silent"):
    return Problem(
        kind=kind, severity=severity, about="node", names=list(names), title="t", detail="", advice="a"
    )


def titles(problems_at, until):
    """Looks every five seconds."""
    troubles, told = [], []
    for now in range(0, until, 5):
        found = news.follow(troubles, problems_at(now), now)
        troubles = found.troubles
        told += [found.notification.title.removeprefix("llmgw: ")] if found.notification else []
    return told, troubles


def test_what_mends_itself_at_once_is_not_told():
    assert titles(lambda now: [problem("a")] if now % 300 < 15 else [], 900) == ([], [])


def test_troubles_that_begin_together_share_a_message_and_a_later_one_gets_its_own():
    since = {"a": 0, "b": 10, "c": 100}
    told, _ = titles(lambda now: [problem(*(name for name in since if since[name] <= now))], 200)
    assert told == ["a, b: t", "c: t"]


def test_a_trouble_that_comes_and_goes_is_soon_told_as_one_and_in_the_end_forgotten():
    told, troubles = titles(lambda now: [problem("a")] if now < 3600 and now % 90 < 30 else [], 8000)
    assert (told, troubles) == (["a: t", "ended: a: t"] * 2, [])


def test_a_warning_is_told_again_when_it_turns_critical_and_not_when_it_eases():
    told, _ = titles(lambda now: [problem("a", severity="critical" if 50 < now < 100 else "warning")], 200)
    assert told == ["a: t", "a: t"]


def test_a_message_stays_short_however_much_breaks():
    problems = [problem(f"m{n}", kind="model_down") for n in range(500)]
    notification = news.follow(news.follow([], problems, 0).troubles, problems, 15).notification
    assert notification.title == "llmgw: m0: t, and 499 more"
    assert notification.body.endswith("and 480 others; see `llmgw ctl status`")
