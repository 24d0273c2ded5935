"""From a real store, through the server's own gRPC methods, to a gateway's table and its file."""

import asyncio
import json
import time
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

import pytest

from llmgw.clients.channel import dial
from llmgw.control.access import keys
from llmgw.control.models import changes
from llmgw.control.restore import waiting
from llmgw.gateway import table as table_module
from llmgw.gateway.feed import TABLE_FILE, Feed
from llmgw.gateway.health import health
from llmgw.gateway.limits import Limits
from llmgw.gateway.table import Table
from llmgw.proto import agent_api
from llmgw.proto.keys import KeyRequest
from llmgw.proto.routes import EndpointBackend, KeyEntry, Route, RouteTable
from llmgw.proto.table_text import PIECE, TableText
from llmgw.proto.traffic import TrafficReport
from llmgw.relay.errors import ApiError
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder
from llmgw.security.tokens import digest
from llmgw.server.agent_api import publisher
from llmgw.server.agent_api.server import AgentApi
from llmgw.server.agent_api.table_reader import TableReader
from llmgw.store import certificates, gateways, restores, routes
from llmgw.util.errors import Unavailable
from tests.support.cluster import free_port
from tests.support.pki import credentials_for
from tests.support.stored import add_model
from tests.support.tables import WIDE, add_keys
from tests.support.waiting import eventually


class Site:
    def __init__(self, state, folder):
        self.state, self.store, self.folder = state, state.store, folder
        self.address = f"127.0.0.1:{free_port()}"
        self.credentials = credentials_for(state.authority, folder / "edge", "gateway", "edge")
        self.file = folder / TABLE_FILE

    @asynccontextmanager
    async def server(self):
        config = self.state.config.model_copy(update={"agent_listen": self.address})
        served = AgentApi(type(self.state)(**vars(self.state) | {"config": config}), Mock())
        served._link = AsyncMock()
        await served.open()
        async with running(served.run()):
            yield served

    def loaded(self):
        table = Table(self.credentials.client_context, Limits())
        feed = Feed(table, [self.address], self.credentials, self.folder)
        feed.load()
        return table, feed

    @asynccontextmanager
    async def gateway(self):
        table, feed = self.loaded()
        async with running(feed.follow()), running(feed.keep_saved()):
            yield table
        feed.save()

    async def create(self, name):
        return digest((await self.store.write(keys.create, "admin", KeyRequest(name=name), admin=True)).key)

    async def revoke(self, which):
        await self.store.write(keys.revoke, "admin", which, admin=True)


@asynccontextmanager
async def running(job):
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
        (ended,) = await asyncio.gather(task, return_exceptions=True)
        assert isinstance(ended, asyncio.CancelledError), ended


@pytest.fixture
def site(state, tmp_path):
    return Site(state, tmp_path)


async def test_past_16_mib_the_table_arrives_whole_and_a_revocation_is_one_more_line(site):
    first, *_ = await site.store.write(add_keys, 450, WIDE)
    async with site.server(), site.gateway() as table:
        sizes = []
        table.on_change.append(lambda: sizes.append(len(table.keys)))
        await eventually(site.file.exists)
        before = site.file.stat()
        assert before.st_size > agent_api.MAX_MESSAGE
        await site.revoke(first)
        await eventually(lambda: digest(first) not in table.keys)
    assert sizes == [450, 449]
    after = site.file.stat()
    assert (after.st_ino, 0 < after.st_size - before.st_size < 300) == (before.st_ino, True)
    assert max(map(len, site.file.read_bytes().splitlines())) < 2 * PIECE
    assert site.loaded()[0].keys.keys() == table.keys.keys()


async def test_a_gateway_of_the_last_release_gets_revocations_at_any_size_and_shows_as_out_of_date(site):
    await site.store.write(add_model, "chat")
    older = await site.store.write(add_keys, 3)

    async def trouble():
        await channel.unary_unary(agent_api.TRAFFIC)(TrafficReport(sender="w").model_dump_json().encode())
        return [each.why for each in await site.store.read(gateways.outdated, time.time())]

    async def next_table():
        message = await call.read()
        assert len(message) <= agent_api.MAX_MESSAGE
        table = RouteTable.model_validate_json(message)
        assert [route.model for route in table.routes] == ["chat"]
        return {key.sha256 for key in table.keys}

    async with site.server(), dial(site.address, site.credentials) as channel:
        call = channel.unary_stream(agent_api.ROUTES)(b"")
        assert (await next_table(), await trouble()) == (set(map(digest, older)), [])
        await site.store.write(add_keys, 450, WIDE)
        assert await next_table() > set(map(digest, older))
        await site.revoke(older[0])
        assert await next_table() & set(map(digest, older)) == set(map(digest, older[1:]))
        assert "until it is upgraded" in (await trouble())[0]


def test_large_routes_leave_a_gateway_of_the_last_release_its_keys():
    large = Route(model="large", created=0, why_empty="x" * 5000)
    table = RouteTable(routes=[large, Route(model="small", created=0)], keys=[KeyEntry(name="k", sha256="k")])
    message, whole = TableText.of(table).in_one_message(1, 4000)
    sent = RouteTable.model_validate_json(message)
    assert (whole, sent.routes, sent.keys) == (False, table.routes[1:], table.keys)


def test_one_more_key_costs_the_store_and_the_wire_the_same_among_many(db):
    def cost(name):
        reader, steps = TableReader(), []
        whole = reader.read(db, TableText(), None)
        db.connection.set_progress_handler(lambda: steps.append(1), 1)
        key = keys.create(db, "admin", KeyRequest(name=name), admin=True).key
        made = reader.read(db, whole.text, whole)
        keys.revoke(db, "admin", key[:13], admin=True)
        revoked = reader.read(db, whole.text, made)
        db.connection.set_progress_handler(None, 1)
        assert (list(made.text.keys), revoked.text) == ([digest(key)], TableText(keys={digest(key): None}))
        return len(steps)

    add_keys(db, 100)
    few = cost("one")
    add_keys(db, 5000)
    assert cost("two") < 1.2 * few


async def test_routes_come_and_go_and_the_file_stays_small(site):
    async with site.server(), site.gateway() as table:
        await site.store.write(add_model, "m")
        await eventually(lambda: "m" in table.models)
        await site.store.write(add_model, "a")
        await eventually(lambda: list(table.models) == ["a", "m"])
        await site.store.write(changes.delete, "admin", "m")
        for number in range(30):
            key = await site.create(f"k{number}")
            await eventually(lambda: key in table.keys)  # noqa: B023
            await site.revoke(f"k{number}")
        await eventually(lambda: not table.keys)
    restarted, _ = site.loaded()
    assert (list(restarted.models), restarted.keys) == (["a"], {})
    assert len(site.file.read_bytes().splitlines()) < 20


def test_the_last_releases_file_is_read_and_only_a_torn_last_change_is_passed_over(site):
    route = Route(model="m", created=0, endpoints=[EndpointBackend(id="e", url="http://127.0.0.1:1/v1")])
    whole = RouteTable(routes=[route], keys=[KeyEntry(name=name, sha256=name) for name in "abc"])
    table = whole.model_dump_json().encode()
    (gone,) = TableText(keys={"a": None}).pieces()
    for content, left in (
        (table, "abc"),
        (b"\n".join([table, gone, gone[:20]]), "bc"),
        (b"\n".join([table, gone[:20], gone, b""]), ""),
        (gone + b"\n", ""),
    ):
        site.file.write_bytes(content)
        loaded, _ = site.loaded()
        assert (loaded.loaded, "".join(loaded.keys)) == (bool(left), left)


async def test_a_file_that_cannot_be_written_stays_until_it_holds_a_revoked_key(site):
    early, late = await site.create("early"), await site.create("late")
    async with site.server():
        async with site.gateway() as table:
            await eventually(lambda: early in table.keys)
            await site.revoke("early")
            await eventually(lambda: early not in table.keys)
        (lock := site.file.with_suffix(".lock")).unlink()
        lock.mkdir()
        async with site.gateway() as table:
            newer = await site.create("newer")
            await eventually(lambda: newer in table.keys)
        assert set(site.loaded()[0].keys) == {late}
        async with site.gateway() as table:
            await site.revoke("late")
            await eventually(lambda: late not in table.keys)
    assert not site.loaded()[0].loaded


async def test_health_says_when_no_server_vouches_for_the_table(site, monkeypatch):
    monkeypatch.setattr(table_module, "OUT_OF_DATE_AFTER", 0.3)
    monkeypatch.setattr(publisher, "RECHECK_EVERY", 0.02)

    def status():
        return table.loaded and json.loads(health(table))["status"]

    async with site.gateway() as table:
        async with site.server() as served:
            await eventually(lambda: status() == "ok")
            with monkeypatch.context() as broken:
                broken.setattr(publisher, "CURRENT_FOR", 0.1)
                broken.setattr(
                    served._publisher._throttle, "turn", AsyncMock(side_effect=Unavailable("no store"))
                )
                await eventually(lambda: status() == "out_of_date")
            await eventually(lambda: status() == "ok")
        await eventually(lambda: status() == "out_of_date")


async def test_a_revoked_gateway_gives_up_its_table_for_good(site):
    holder = Holder.of(site.credentials.certificate.read_bytes())
    await site.store.write(certificates.record, holder.fingerprint, holder.identity, holder.not_after)
    await site.create("app")
    async with site.server(), site.gateway() as table:
        await eventually(site.file.exists)
        await site.store.write(certificates.revoke, Identity(Role.GATEWAY, "edge"))
        await eventually(lambda: not table.keys)
        with pytest.raises(ApiError, match="revoked"):
            health(table)
    assert not site.loaded()[0].loaded


async def test_while_a_restore_waits_a_gateway_keeps_its_table_and_loses_only_what_is_revoked(site):
    kept, early, late = [await site.create(name) for name in ("kept", "early", "late")]
    async with site.server(), site.gateway() as table:
        await eventually(lambda: table.loaded)
    await site.store.write(waiting.begin, time.time())
    await site.revoke("early")
    newer = await site.create("newer")
    async with site.server(), site.gateway() as table:
        await eventually(lambda: early not in table.keys)
        await site.revoke("late")
        await eventually(lambda: late not in table.keys)
        assert set(table.keys) == {kept}
        await site.store.write(lambda db: (restores.change(db, paused=False), routes.changed(db)))
        await eventually(lambda: set(table.keys) == {kept, newer})
