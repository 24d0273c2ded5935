"""Files from node to node, with the real agent API, real TLS and sockets on loopback."""

import os
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import grpc
import pytest

from llmgw.agent.peers import download, uploads
from llmgw.clients import peers as links
from llmgw.clients.channel import dial_peer
from llmgw.clients.files import FileSources
from llmgw.control.nodes import membership
from llmgw.proto import agent_api, peers
from llmgw.proto.peers import PIECE, Offer, Peer, PeerRequest, Progress, set_id
from llmgw.server.agent_api import chains, files
from llmgw.store import offers
from llmgw.util.errors import NotFound, Unavailable
from tests.support.cluster import free_port
from tests.support.peers import RunningApi, grant, site_of
from tests.support.pki import credentials_for
from tests.support.rot import rot
from tests.support.waiting import eventually, until

CONTENT = os.urandom(6 * PIECE + 5)
NAMES = [f"n{number}" for number in range(1, 7)]


@pytest.fixture
def server_settings():
    return {"agent_listen": f"127.0.0.1:{free_port()}"}


@pytest.fixture
def site(state, tmp_path, monkeypatch):
    monkeypatch.setattr("llmgw.server.agent_api.peers.REREAD_AFTER", 0)
    monkeypatch.setattr(links, "DIAL_WITHIN", 60)
    monkeypatch.setattr(chains, "GONE_AFTER", 3600)
    monkeypatch.setattr("llmgw.server.agent_api.peers.GONE_AFTER", 3600)
    # On a busy machine, the server might otherwise be tried in the middle of any test.
    monkeypatch.setattr(chains.Chains, "_plan_trial", lambda _: None)
    with site_of(state, tmp_path) as made:
        yield made


@pytest.fixture
def blob(state):
    grant(state, NAMES, [made := state.cache.put("weights", CONTENT)])
    return made


@pytest.fixture
def holder(site, blob):
    node = site.node("n1")
    assert node.fetch([blob]) == {"server": blob.size}
    return node


def after_pieces(node, count, then):
    """Has each of the node's uploads call `then` when it has sent so many pieces."""
    pieces = node.files.uploads._pieces

    def interrupted(*arguments):
        for number, piece in enumerate(filter(None, pieces(*arguments))):
            if number == count:
                yield from then() or ()
            yield piece

    node.files.uploads._pieces = interrupted


def asked_of(node, credentials, blob, files=None):
    """The pieces that the node sends to the holder of the credentials."""
    request = PeerRequest(files=files or set_id([blob.sha256]), sha256=blob.sha256, piece=0)
    with dial_peer(Peer(node=node.name, address=str(node.files.uploads.address)), credentials) as channel:
        yield from channel.unary_stream(peers.SEND)(request.model_dump_json().encode())


def refusal(pieces):
    with pytest.raises(grpc.RpcError) as caught:
        list(pieces)
    return caught.value.code()


def test_nodes_that_start_together_pass_on_what_they_are_still_fetching(site, state, monkeypatch):
    blobs = [state.cache.put(f"package-{size}", CONTENT[:size]) for size in (0, 1, PIECE, 3 * PIECE + 1)]
    grant(state, NAMES, blobs)
    nodes, large = [site.node(name) for name in NAMES], blobs[-1]
    read = files.Files._read

    async def wait_for_the_chain(self, file, sha256, role):
        if sha256 == large.sha256 and file.tell() == 2 * PIECE:
            await eventually(lambda: all(node.cache.held(large) == 2 * PIECE for node in nodes))
        return await read(self, file, sha256, role)

    monkeypatch.setattr(files.Files, "_read", wait_for_the_chain)
    with ThreadPoolExecutor(len(nodes)) as pool:
        list(pool.map(lambda node: node.fetch(blobs), nodes))
    assert all(node.has(blobs) for node in nodes)
    size = sum(blob.size for blob in blobs)
    with state.store.reading() as db:
        assert offers.received(db) == {"server": size, "peer": 5 * size}


def test_the_nearest_holder_gives_the_file_and_the_progress_names_it(site, blob):
    for name, rack in (("n1", "r1"), ("n2", "r2"), ("n3", "r3")):
        site.node(name, rack=rack).fetch([blob])
    node = site.node("n4", rack="r2")
    assert node.fetch([blob]) == {"peer": blob.size}
    assert node.told[-1] == "weights from n2" and node.has([blob])


def test_a_peer_that_lies_costs_one_piece_and_is_not_asked_again(site, state, blob, holder):
    other = state.cache.put("other", b"other")
    grant(state, NAMES, [other], "another")
    holder.fetch([other])
    rot(holder.cache.path(blob.sha256), 2 * PIECE + 7)
    node = site.node("n2")
    assert node.fetch([blob]) == {"peer": 2 * PIECE, "server": blob.size - 2 * PIECE}
    assert node.fetch([other]) == {"server": other.size}
    assert node.has([blob, other])


def test_with_more_bad_peers_than_it_can_name_a_node_ends_at_the_server(site, blob, holder, monkeypatch):
    monkeypatch.setattr(download, "MOST_AVOIDED", 1)
    (other := site.node("n2")).fetch([blob])
    for each in (holder, other):
        rot(each.cache.path(blob.sha256), 7)
    dialled, dial = [], links.PeerLink

    def once_each(peer, credentials):
        assert peer.node not in dialled, "it goes round in circles"
        dialled.append(peer.node)
        return dial(peer, credentials)

    monkeypatch.setattr(download, "PeerLink", once_each)
    assert site.node("n3").fetch([blob]) == {"server": blob.size}
    assert dialled == ["n1", "n2"]


def test_a_peer_that_dies_is_replaced_by_another_from_the_same_byte(site, blob):
    far, near = site.node("n1", rack="r1"), site.node("n2", rack="r2")
    far.fetch([blob]), near.fetch([blob])
    node = site.node("n3", rack="r2")

    def die():
        until(lambda: node.cache.held(blob) == 3 * PIECE)
        near.files.uploads._server.stop(None)

    after_pieces(near, 3, die)
    assert node.fetch([blob]) == {"peer": blob.size}
    assert node.told[-1] == "weights from n1" and node.has([blob])


def test_a_peer_that_stalls_is_left(state, tmp_path, blob, monkeypatch):
    monkeypatch.setattr("llmgw.server.agent_api.peers.REREAD_AFTER", 0)
    monkeypatch.setattr(links, "DIAL_WITHIN", 60)
    for name in ("FIRST_TRIAL", "RATE_OVER", "LONGEST_BETWEEN_TRIALS"):
        monkeypatch.setattr(chains, name, 0.5)

    def stall():
        while True:
            yield None

    with site_of(state, tmp_path) as site:
        (slow := site.node("n1")).fetch([blob])
        after_pieces(slow, 0, stall)
        node = site.node("n2")
        assert node.fetch([blob]) == {"server": blob.size}
        assert "weights from n1" in node.told and node.has([blob])


def test_a_node_leaves_a_stalled_peer_also_when_it_cannot_reach_the_next(site, blob, holder, monkeypatch):
    stalled, left = threading.Event(), threading.Event()
    gone = Peer(node="n3", address=f"127.0.0.1:{free_port()}")
    first = Peer(node="n1", address=str(holder.files.uploads.address))
    monkeypatch.setattr(chains.Chains, "answer", lambda *_: gone if stalled.is_set() else first)

    def stall():
        stalled.set()
        left.wait(20)

    after_pieces(holder, 0, stall)
    try:
        assert site.node("n2").fetch([blob]) == {"server": blob.size}
    finally:
        left.set()


def test_behind_a_firewall_only_the_first_download_waits_for_peers(site, state, blob, monkeypatch):
    other = state.cache.put("other", b"other")
    grant(state, NAMES, [other], "another")
    # It takes connections and answers nothing, as a firewall that drops packets seems to.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for name in NAMES[:4]:
            with closing(FileSources([state.config.agent_listen], site.node(name).credentials)) as server:
                sets = [set_id([each.sha256]) for each in (blob, other)]
                server.ask(agent_api.OFFER, Offer(sets=sets, port=silent.getsockname()[1]))
        dialled, let_go, dial = [], threading.Event(), links.PeerLink

        def counted(peer, credentials):
            dialled.append(peer.node)
            assert len(dialled) <= 2 or let_go.wait(60), "the download waits for this dial"
            return dial(peer, credentials)

        monkeypatch.setattr(download, "PeerLink", counted)
        monkeypatch.setattr(links, "DIAL_WITHIN", 0.1)
        node = site.node("n5")
        assert node.fetch([blob]) == {"server": blob.size}
        assert dialled[:2] == ["n1", "n2"]
        assert node.fetch([other]) == {"server": other.size}
        let_go.set()


def test_after_a_restart_a_node_goes_on_from_where_it_was_and_still_offers_its_files(site, blob, holder):
    node = site.node("n2")
    node.cache.folder("partial")
    node.cache.partial_path(blob.sha256).write_bytes(CONTENT[: 2 * PIECE + 99])
    holder.files.uploads.close()
    holder.start()
    site.api.close()
    site.start_api()
    assert node.fetch([blob]) == {"peer": blob.size - 2 * PIECE - 99}
    assert node.has([blob])


def test_a_transfer_outlives_its_server_where_there_is_another(site, state, blob, monkeypatch):
    monkeypatch.setattr(uploads, "ADMITTED_FOR", 0)
    config = state.config.model_copy(update={"agent_listen": f"127.0.0.1:{free_port()}"})
    with closing(RunningApi(replace(state, config=config))):
        servers = [state.config.agent_listen, config.agent_listen]
        giver, node = site.node("n1", servers), site.node("n2", servers)
        giver.fetch([blob])
        after_pieces(giver, 2, site.api.close)
        assert node.fetch([blob]) == {"peer": blob.size}


def test_a_file_that_is_removed_while_it_is_sent_arrives_and_is_then_no_longer_offered(
    site, state, blob, holder
):
    after_pieces(holder, 1, holder.cache.path(blob.sha256).unlink)
    assert site.node("n2").fetch([blob]) == {"peer": blob.size}
    holder.files.offer()
    with state.store.reading() as db:
        assert {node for node, offered in offers.every(db).items() if offered.sets} == {"n2"}


def test_a_server_whose_own_copy_has_rotted_gets_no_wrong_file_accepted_and_no_peer_shunned(
    site, state, blob, holder
):
    rot(state.cache.path(blob.sha256), PIECE)
    node = site.node("n2")
    with pytest.raises((NotFound, Unavailable)):
        node.fetch([blob])
    assert node.cache.held(blob) == 0
    state.cache.put("weights", CONTENT)
    node.files.offer()
    assert node.fetch([blob]) == {"peer": blob.size} and node.has([blob])


def test_a_peer_sends_only_a_sets_files_and_only_to_a_node_that_they_are_meant_for(
    site, state, blob, holder, tmp_path
):
    denied, meant = grpc.StatusCode.PERMISSION_DENIED, site.node("n2").credentials
    assert b"".join(asked_of(holder, meant, blob)) == CONTENT
    assert refusal(asked_of(holder, site.node("stranger").credentials, blob)) == denied
    for role in ("gateway", "server", "node"):
        # The last has the name of a node that may, and a key that the store does not know.
        assert (
            refusal(asked_of(holder, credentials_for(state.authority, tmp_path / role, role, "n2"), blob))
            == denied
        )
    private = holder.cache.put("private", b"private")
    grant(state, ["n2"], [private], "another")
    assert refusal(asked_of(holder, meant, private)) == denied
    assert refusal(asked_of(holder, meant, private, set_id([blob.sha256]))) == denied


def test_a_node_that_is_removed_loses_its_transfer_and_is_no_source(site, state, blob, holder, monkeypatch):
    monkeypatch.setattr(uploads, "ADMITTED_FOR", 0)
    (node := site.node("n2")).fetch([blob])

    def remove():
        with state.store.writing() as db:
            membership.forget(db, "test", "n2")

    after_pieces(holder, 2, remove)
    assert refusal(asked_of(holder, node.credentials, blob)) == grpc.StatusCode.PERMISSION_DENIED
    site.api.refresh()
    assert refusal(asked_of(node, holder.credentials, blob)) == grpc.StatusCode.UNAVAILABLE
    with state.store.reading() as db:
        assert list(offers.every(db)) == ["n1"]


def test_the_server_tells_a_node_nothing_about_files_that_are_not_meant_for_it(site, state, blob, holder):
    progress = Progress(files=set_id([blob.sha256]), size=blob.size, position=0, received=0)
    asks = {agent_api.SOURCE: progress, agent_api.DIGESTS: agent_api.FetchRequest(sha256=blob.sha256)}
    with closing(FileSources([state.config.agent_listen], site.node("stranger").credentials)) as server:
        for method, request in asks.items():
            with pytest.raises(NotFound, match="not meant for stranger"):
                server.ask(method, request)


def test_a_node_that_answers_at_anothers_port_is_not_taken_for_it(site, holder):
    with pytest.raises(links.PeerFailed, match="cannot be reached"):
        links.PeerLink(
            Peer(node="n3", address=str(holder.files.uploads.address)), site.node("n2").credentials
        )


def test_a_node_sends_no_more_than_so_many_files_at_once(site, blob, holder):
    credentials, let_go = site.node("n2").credentials, threading.Event()
    after_pieces(holder, 1, lambda: let_go.wait(60) and None)
    open_ones = [asked_of(holder, credentials, blob) for _ in range(uploads.MOST_UPLOADS)]
    assert all(map(next, open_ones))
    assert refusal(asked_of(holder, credentials, blob)) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert site.node("n3").fetch([blob]) == {"server": blob.size}
    let_go.set()


def test_beside_a_server_of_release_0_1_0_files_come_from_the_server(site, blob, holder, monkeypatch):
    node = site.node("n2")
    monkeypatch.setattr(agent_api, "SOURCE", "/llmgw.Door/Unknown")
    assert node.fetch([blob]) == {"server": blob.size}


def test_a_file_of_several_batches_of_digests_takes_little_memory(site, state):
    blob = state.cache.put("large", b"".join(b"%8d" % piece * (PIECE // 8) for piece in range(70)))
    grant(state, NAMES, [blob])
    site.node("n1").fetch([blob])
    node = site.node("n2")
    tracemalloc.start()
    try:
        assert node.fetch([blob]) == {"peer": blob.size}
        assert tracemalloc.get_traced_memory()[1] < 24 * PIECE
    finally:
        tracemalloc.stop()
