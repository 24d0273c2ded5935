import pytest

from llmgw.artifacts import conda, containers
from llmgw.artifacts.cache import Cache
from llmgw.util.errors import BadInput, Refused
from tests.support.github import StandInGitHub
from tests.support.slurm_site import publish_containers

PYXIS, DIGEST = "pyxis-0.24.0.tar.gz", "ab" * 32


@pytest.fixture
def site(tmp_path):
    with StandInGitHub(tmp_path / "github") as github:
        cache = Cache(tmp_path / "cache")

        def fetch(given, family="deb"):
            return containers.fetch(cache, github.url, conda.host_platform(), family, given, lambda _: None)

        yield github, publish_containers(github.folder, tmp_path), fetch


def test_the_operator_is_told_which_digests_to_supply():
    with pytest.raises(BadInput) as refusal:
        containers.check_digests({"enroot-4.1.2-1.el8.x86_64.rpm": DIGEST}, ["linux-64", "linux-aarch64"])
    assert f"on --sha256 enroot_4.1.2-1_arm64.deb=DIGEST --sha256 {PYXIS}=DIGEST`" in str(refusal.value)
    assert "NVIDIA/enroot/releases/tag/v4.1.2" in str(refusal.value)
    with pytest.raises(BadInput, match=f"did you mean {PYXIS}"):
        containers.check_digests({"pyxis.tar.gz": DIGEST}, [])
    with pytest.raises(BadInput, match="64 hexadecimal"):
        containers.check_digests({PYXIS: DIGEST[1:]}, [])


def test_files_are_fetched_once_and_then_need_no_network(site):
    github, given, fetch = site
    orders = fetch({name: f"SHA256:{digest.upper()}" for name, digest in given.items()})
    assert {blob.name: blob.sha256 for blob in (orders.enroot, orders.enroot_caps, orders.pyxis)} == given
    github.status = 503
    assert fetch(given) == orders
    assert fetch({name: digest for name, digest in given.items() if "caps" not in name}).enroot_caps is None
    with pytest.raises(BadInput, match=r"\.rpm=DIGEST"):
        fetch(given, "rpm")


def test_a_file_with_another_digest_is_refused(site):
    _, given, fetch = site
    for name in given:
        with pytest.raises(Refused, match="does not have the digest") as refusal:
            fetch(given | {name: DIGEST})
        assert str(refusal.value).startswith(name)
