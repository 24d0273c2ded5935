"""Two agent APIs on one PostgreSQL, in this process."""

import asyncio
import os
from contextlib import closing
from functools import partial

import grpc
import pytest

from llmgw.artifacts import bundle, child, conda, containers, contents, exporter
from llmgw.artifacts.cache import Cache
from llmgw.clients.channel import dial
from llmgw.clients.files import FileSources
from llmgw.control.cache import peers
from llmgw.control.cache import pruning as cache
from llmgw.control.cluster import Cluster
from llmgw.proto import agent_api
from llmgw.proto.files import Blob
from llmgw.proto.reports import Health, NodeReport
from llmgw.proto.weights import SourceFile, Weights
from llmgw.server.agent_api import guard
from llmgw.server.cache_upkeep import CacheUpkeep
from llmgw.server.copies import FileCopier
from llmgw.store import lost_files, nodes, operations
from llmgw.util.errors import NotFound, Refused, Unavailable
from tests.artifacts.conftest import hub  # noqa: F401
from tests.artifacts.models import save_gguf
from tests.support import stored
from tests.support.agent_apis import agent_apis
from tests.support.cluster import free_port
from tests.support.github import StandInGitHub, publish_exporter
from tests.support.rot import rot
from tests.support.slurm_site import publish_containers

pytestmark = pytest.mark.real

CONTENT = os.urandom(3 * 2**20 + 1)


@pytest.fixture
async def both(tmp_path, postgres):
    with postgres.blank_store() as url:
        async with agent_apis(tmp_path, url, *[{"address": f"127.0.0.1:{free_port()}"}] * 2) as made:
            yield made


async def granted(server):
    blob = server.cache.put("weights", CONTENT)
    await server.store.write(operations.grant, "test", ["n1"], {blob.sha256})
    return blob


async def read(blob, node, *addresses, offset=0):
    with closing(FileSources(addresses, node)) as sources:
        return await asyncio.to_thread(lambda: b"".join(sources.read(blob, offset)))


async def test_a_server_hands_out_a_file_that_only_another_has_to_the_node_that_it_is_meant_for(both):
    a, b = both
    secret = a.cache.put("another node's", b"x")
    with pytest.raises(Refused, match="not meant for n1"):
        await read(secret, a.node, b.address)
    blob = await granted(a)
    readers = [read(blob, a.node, b.address, offset=offset) for offset in (0, 5)]
    assert await asyncio.gather(*readers) == [CONTENT, CONTENT[5:]]
    assert b.cache.has(blob) and not b.cache.has(secret)


async def test_a_file_in_use_is_copied_before_any_node_asks_and_so_outlives_its_server(both):
    a, b = both
    blob, unused = await granted(a), a.cache.put("unused", b"x")
    await asyncio.to_thread(FileCopier(b).catch_up)
    await a.agent_api._server.stop(None)
    assert await read(blob, a.node, a.address, b.address) == CONTENT
    assert not b.cache.has(unused)


async def test_a_damaged_copy_is_neither_kept_nor_passed_on(both):
    a, b = both
    blob = await granted(a)
    a.cache.path(blob.sha256).write_bytes(CONTENT[::-1])
    with pytest.raises(Refused, match="cache cannot give it"):
        await read(blob, a.node, b.address)
    assert (a.cache.held(blob), b.cache.held(blob)) == (0, 0)


async def test_a_server_repairs_its_copy_from_another_when_a_node_asks_again(both, tmp_path):
    a, b = both
    blob = await granted(a)
    b.cache.put("weights", CONTENT)
    rot(a.cache.path(blob.sha256))
    with closing(FileSources([a.address], a.node)) as reader:
        path = await asyncio.to_thread(
            Cache(tmp_path / "node").write_twice, blob, partial(reader.read, blob), lambda _: None
        )
    assert path.read_bytes() == a.cache.path(blob.sha256).read_bytes() == CONTENT


async def test_a_silent_server_may_have_what_is_missing_here_so_that_is_tried_again(both, tmp_path):
    a, b = both
    blob = await granted(a)
    await a.agent_api._server.stop(None)
    with pytest.raises(Unavailable, match=f"{a.address} did not answer"):
        await read(blob, a.node, b.address)
    model = Weights(
        source=f"file:{tmp_path}/m.gguf", format="gguf", files=[SourceFile(name="m.gguf", size=1)]
    )
    with pytest.raises(Unavailable, match=f"does not exist; the server at {a.address} did not answer"):
        await asyncio.to_thread(peers.prepare_weights, b.cache, model, lambda _: None, "llamacpp")


async def test_a_node_can_give_back_only_a_lost_file_and_only_its_true_bytes(both, tmp_path):
    a, _ = both
    blob = Cache(tmp_path / "node").put("weights", CONTENT)

    async def give(content):
        async with dial(a.address, a.node) as channel:
            await channel.stream_unary(agent_api.GIVE_BACK)(iter([blob.sha256.encode(), content]))

    with pytest.raises(grpc.aio.AioRpcError, match="no server has lost"):
        await give(CONTENT)
    await a.store.write(lost_files.add, "file:/m", [blob])
    with pytest.raises(grpc.aio.AioRpcError, match="wrong sha256"):
        await give(CONTENT[::-1])
    await give(CONTENT)
    assert a.cache.has(blob) and await a.store.read(lost_files.every) == []


async def test_a_prune_on_one_server_reaches_the_others(both, hub, tmp_path):  # noqa: F811
    hub.add("org/old", save_gguf(tmp_path / "old" / "m.gguf").parent)
    a, b = (Cluster(each.config, each.store, each.authority, each.cache, each.credentials) for each in both)
    blob = b.cache.put("old", b"x")
    contents.record(b.cache, contents.Contents(source="hf:org/old", blobs=[blob]))
    await asyncio.to_thread((upkeep := CacheUpkeep(b)).follow_prunes)
    assert b.cache.has(blob)
    await asyncio.to_thread(cache.prune, a, "ada", dry_run=False)
    await asyncio.to_thread(upkeep.follow_prunes)
    assert not b.cache.has(blob)


async def test_a_download_goes_on_at_the_next_server_from_the_byte_that_it_had_reached(both):
    a, b = both
    blob = await granted(a)
    b.cache.put("weights", CONTENT)

    async def admit_twice(context, *roles, admit=a.agent_api._guard.admit, calls=iter(range(9))):  # noqa: B008
        if next(calls) == 2:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "going down")
        return await admit(context, *roles)

    a.agent_api._guard.admit = admit_twice
    assert await read(blob, a.node, f"127.0.0.1:{free_port()}", a.address, b.address) == CONTENT


async def test_a_server_takes_from_another_before_it_turns_to_the_source(both):
    a, b = both
    blob = await granted(a)
    # As `prefetch` leaves it: in one cache, and not in the store.
    (a.cache.folder("notes", "pins") / "abc.json").write_text(blob.model_dump_json())
    assert await asyncio.to_thread(b.cache.recall, "pins", "abc", Blob) == blob
    await asyncio.to_thread(b.cache.receive, blob, lambda _: pytest.fail("it downloaded"), lambda _: None)
    assert b.cache.has(blob)


async def test_a_server_that_built_an_earlier_bundle_takes_the_newer_one_from_the_server_that_built_it(
    both, monkeypatch
):
    a, b = both
    monkeypatch.setattr(bundle.bundle_source, "dependencies", dict)
    key = bundle.key_of(bundle._BASE_VERSION, bundle.PYTHON, {})
    for server, source in ((b, "earlier"), (a, bundle.bundle_source.digest())):
        built = bundle.Bundle(blob=server.cache.put("bundle", source.encode()), release="1", unpacked_size=1)
        base = bundle._Base(key=key, blob=built.blob, unpacked_size=1)
        entry = bundle._Entry(source=source, base=base, bundle=built)
        await asyncio.to_thread(bundle._record, server.cache, "linux-64", entry)
    monkeypatch.setattr(conda, "tool", lambda *_: pytest.fail("it built its own"))
    assert await asyncio.to_thread(bundle.build, b.cache, "linux-64", lambda _: None) == built
    assert b.cache.has(built.blob)


async def test_weights_on_one_servers_disk_are_prepared_by_that_server_and_outlive_it(
    both, tmp_path, monkeypatch
):
    a, b = both
    save_gguf(file := tmp_path / "m.gguf")
    pinned = SourceFile(name=file.name, size=file.stat().st_size, mtime_ns=file.stat().st_mtime_ns)
    model = Weights(source=f"file:{file}", format="gguf", files=[pinned])

    def only_on_a(module, request, *rest, run=child.run):
        if request["cache"] != str(a.cache.root):
            raise NotFound(f"{file} does not exist")
        return run(module, request, *rest)

    monkeypatch.setattr(child, "run", only_on_a)
    outdated = model.model_copy(update={"files": [pinned.model_copy(update={"mtime_ns": 1})]})
    with pytest.raises(Refused, match=f"does not exist; on the server at {a.address}, .* has changed since"):
        await asyncio.to_thread(peers.prepare_weights, b.cache, outdated, lambda _: None, "llamacpp")
    served = await asyncio.to_thread(peers.prepare_weights, b.cache, model, lambda _: None, "llamacpp")
    assert b.cache.path(served.blobs[0].sha256).read_bytes() == file.read_bytes()
    await a.agent_api._server.stop(None)
    assert (
        await asyncio.to_thread(peers.prepare_weights, b.cache, model, lambda _: None, "llamacpp") == served
    )


async def test_release_files_that_one_server_has_need_no_network_on_another(both, tmp_path):
    def fetch(cache):
        platform = conda.host_platform()
        return (
            exporter.fetch(cache, platform, github.url, lambda _: None),
            containers.fetch(cache, github.url, platform, "deb", digests, lambda _: None),
        )

    a, b = both
    with StandInGitHub(tmp_path / "github") as github:
        publish_exporter(github.folder, b"program")
        digests = publish_containers(github.folder, tmp_path)
        program, orders = await asyncio.to_thread(fetch, a.cache)
        github.asked.clear()
        assert await asyncio.to_thread(fetch, b.cache) == (program, orders)
        assert github.asked == []
    assert all(map(b.cache.has, (program, orders.enroot, orders.pyxis)))


@pytest.mark.parametrize("method", [agent_api.HOLDS, agent_api.NOTE, agent_api.PREPARE])
async def test_what_servers_ask_of_each_other_is_not_for_nodes(both, method):
    async with dial(both[0].address, both[0].node) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await channel.unary_unary(method)(b"{}")
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED


async def test_a_report_that_a_frozen_server_held_does_not_undo_a_later_one(both, monkeypatch):
    a, b = both
    await a.store.write(stored.add_node, "n1")
    node = await a.store.read(nodes.get, "n1")

    async def report(call, cpus):
        machine = node.machine.model_copy(update={"cpus": cpus})
        whole = NodeReport(machine=machine, load=node.load, engines=node.engines, health=Health(problems=[]))
        await call.write(whole.model_dump_json(exclude_none=True).encode())
        return await call.read()

    async with dial(a.address, a.node) as old, dial(b.address, a.node) as new:
        stale = old.stream_stream(agent_api.REPORT)()
        await report(stale, 1)
        fresh = new.stream_stream(agent_api.REPORT)()
        orders = agent_api.DesiredState.model_validate_json(await report(fresh, 3))
        with pytest.raises(grpc.aio.AioRpcError, match="opened a later stream"):
            await report(stale, 2)
        assert (await a.store.read(nodes.get, "n1")).machine.cpus == 3
        assert orders.servers == sorted([a.address, b.address])

        monkeypatch.setattr(guard, "STALE_AFTER", 0)
        with pytest.raises(grpc.aio.AioRpcError, match="this server cannot reach the store"):
            await report(fresh, 4)
