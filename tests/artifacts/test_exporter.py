import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmgw.artifacts import exporter, github
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable
from tests.support.github import StandInGitHub, publish, publish_exporter

ARCHIVE = f"node_exporter-{exporter.VERSION}.linux-amd64.tar.gz"


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with StandInGitHub(tmp_path / "site") as site:
        yield site


def fetch(cache, url, platform="linux-64", **more):
    return cache.path(exporter.fetch(cache, platform, url, lambda _: None, **more).sha256).read_bytes()


def test_the_program_is_taken_from_its_platforms_archive_and_then_needs_no_network(cache, site):
    publish_exporter(site.folder, b"for arm", ["arm64"])
    assert fetch(cache, site.url + "/", "linux-aarch64") == b"for arm"
    release = "/prometheus/node_exporter/releases/download/v1.12.1"
    assert set(site.asked) == {
        f"{release}/sha256sums.txt",
        f"{release}/node_exporter-1.12.1.linux-arm64.tar.gz",
    }
    site.asked.clear()
    assert fetch(cache, site.url, "linux-aarch64") == b"for arm"
    assert site.asked == []
    with pytest.raises(Refused, match=f"no checksum for {ARCHIVE}"):
        fetch(cache, site.url)


def test_an_archive_that_differs_from_its_checksum_is_not_kept(cache, site):
    archive = publish_exporter(site.folder, b"program") / ARCHIVE
    sound = archive.read_bytes()
    archive.write_bytes(sound + b"more")
    with pytest.raises(Unavailable, match="wrong sha256"):
        fetch(cache, site.url)
    assert not list(cache.folder("blobs").iterdir())
    archive.write_bytes(sound)
    assert fetch(cache, site.url) == b"program"


def test_a_missing_release_and_an_archive_without_the_program_are_named(cache, site):
    with pytest.raises(NotFound, match=r"no sha256sums\.txt of prometheus/node_exporter"):
        fetch(cache, site.url)
    publish(site.folder, exporter.REPOSITORY, f"v{exporter.VERSION}", {ARCHIVE: b"<html>"})
    with pytest.raises(Refused, match="is not an archive that holds"):
        fetch(cache, site.url)


@pytest.mark.parametrize("status", [403, 503])
def test_a_server_that_fails_is_asked_once_for_all_nodes_and_again_later(cache, site, status, monkeypatch):
    publish_exporter(site.folder, b"program")
    site.status = status
    with ThreadPoolExecutor(3) as pool:
        attempts = [pool.submit(fetch, cache, site.url) for _ in range(3)]
    assert [type(attempt.exception()) for attempt in attempts] == [Unavailable] * 3
    site.status = None
    with pytest.raises(Unavailable, match=f"answered {status}.*not tried again"):
        fetch(cache, site.url, "linux-aarch64")
    assert len(site.asked) == 1
    monkeypatch.setattr(github, "RETRY_AFTER", 0)
    assert fetch(cache, site.url) == b"program"


def test_insisting_asks_again_at_once_and_ends_the_rest(cache, site):
    publish_exporter(site.folder, b"program")
    site.status = 503
    with pytest.raises(Unavailable):
        fetch(cache, site.url)
    site.status = None
    assert fetch(cache, site.url, retry_now=True) == fetch(cache, site.url, "linux-aarch64") == b"program"


def test_a_closed_port_and_a_mute_server_are_unavailable_and_show_no_password(cache, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(github, "ANSWER_SECONDS", 0.3)
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        url = f"http://user:secret@127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(Unavailable, match="refused") as closed:
            fetch(cache, url)
        mute.listen()
        with pytest.raises(Unavailable, match="did not answer within") as silent:
            fetch(cache, url, retry_now=True)
    assert "secret" not in f"{closed.value}{silent.value}"


def test_an_address_that_is_none_is_bad_input(cache):
    with pytest.raises(BadInput, match="`github`"):
        fetch(cache, "http://127.0.0.1:port")


def test_a_file_with_a_known_digest_needs_no_list_of_checksums(cache, site):
    (publish(site.folder, "org/tool", "v1", {"tool+cu1.whl": b"wheel"}) / "sha256sums.txt").unlink()
    release, digest = github.Release(site.url, "org/tool", "v1"), hashlib.sha256(b"wheel").hexdigest()
    blob = github.fetch(cache, release, "tool+cu1.whl", lambda _: None, sha256=digest)
    assert cache.path(blob.sha256).read_bytes() == b"wheel"
