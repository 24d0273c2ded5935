import pytest

from tests.gateway.harness import Gateway
from tests.gateway.scripted import Script
from tests.runner.harness import Site
from tests.support.fake_engine import serving_on_loopback


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Shared by a module's tests, each of which gives it the table that it needs."""
    with Site(tmp_path_factory.mktemp("site")) as site, Gateway(site) as gateway:
        gateway.agent_api.start()
        yield gateway.start()


@pytest.fixture
def own_gateway(tmp_path):
    """Not yet started, and neither is its agent API."""
    with Site(tmp_path) as site, Gateway(site) as gateway:
        yield gateway


@pytest.fixture
def engine(tmp_path):
    with serving_on_loopback(tmp_path / "engine") as server:
        yield server


@pytest.fixture
def script(gateway):
    script = Script(gateway.site)
    yield script
    script.close()
