import pytest

from llmgw import __version__
from llmgw.artifacts import bundle, bundle_releases
from llmgw.artifacts.cache import Cache
from llmgw.util.errors import BadInput, NotFound, Refused
from tests.support.github import StandInGitHub


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with StandInGitHub(tmp_path / "releases") as site:
        yield site


@pytest.fixture(params=["folder", "url"])
def releases(request, site):
    return site.url + "/" if request.param == "url" else str(site.folder)


def published(site, content=b"archive"):
    maker = Cache(site.folder.parent / "maker")
    blob = maker.put("archive", content)
    release = f"{__version__}-{blob.sha256[:12]}"
    blob = blob.model_copy(update={"name": f"llmgw-{release}-linux-64.tar.gz"})
    made = bundle.Bundle(blob=blob, release=release, unpacked_size=99)
    bundle_releases.publish(maker, made, "linux-64", site.folder)
    return made


def obtain(cache, releases, platform="linux-64"):
    return bundle_releases.obtain(cache, platform, releases, lambda _: None)


def test_the_bundle_published_last_is_received(cache, site, releases):
    for content in (b"first", b"second"):
        made = published(site, content)
        assert obtain(cache, releases) == made
        assert cache.path(made.blob.sha256).read_bytes() == content


def test_a_missing_bundle_says_how_to_write_it(cache, site, releases):
    (site.folder / published(site).blob.name).unlink()
    for platform in ("linux-64", "linux-aarch64"):
        with pytest.raises(NotFound, match=f"llmgw prefetch --platform {platform} --releases"):
            obtain(cache, releases, platform)


@pytest.mark.parametrize("content", [b"archivE", b"arch", b"archive and more"])
def test_a_damaged_bundle_is_refused_for_good(cache, site, releases, content):
    made = published(site)
    (site.folder / made.blob.name).write_bytes(content)
    with pytest.raises(Refused, match="does not match its published checksum") as refusal:
        obtain(cache, releases)
    assert type(refusal.value) is Refused
    assert not cache.has(made.blob)
    assert published(site) == obtain(cache, releases)


@pytest.mark.parametrize(
    ("old", "new"),
    [("{", "<"), ("linux-64", "linux-aarch64"), (__version__, "0.0.1"), ('"release": "', '"release": "../')],
)
def test_a_description_of_something_else_is_refused(cache, site, releases, old, new):
    published(site)
    (description,) = site.folder.glob("*.json")
    description.write_text(description.read_text().replace(old, new))
    with pytest.raises(Refused, match="is damaged"):
        obtain(cache, releases)


def test_a_bundle_that_was_received_outlasts_its_server(cache, site):
    made = published(site)
    obtain(cache, site.url)
    site.status = 503
    assert obtain(cache, site.url) == made


def test_errors_about_an_address_show_no_password(cache, site):
    with pytest.raises(NotFound) as refusal:
        obtain(cache, site.url.replace("//", "//user:secret@"))
    assert "secret" not in str(refusal.value)
    with pytest.raises(BadInput, match="--releases"):
        obtain(cache, "ftp://127.0.0.1/releases")
