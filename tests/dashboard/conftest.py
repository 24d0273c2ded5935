import shutil

import pytest

from llmgw.config.server import ServerConfig
from llmgw.server.state import open_state
from tests.dashboard import seed
from tests.dashboard.reading import MARKUP
from tests.support.admin import Listener

RACKS = 4


def _open(folder):
    places = {
        "state_dir": folder / "state",
        "cache_dir": folder / "cache",
    }
    return open_state(ServerConfig(**places, **seed.settings(RACKS)))


@pytest.fixture(scope="session")
def seeded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeded")
    cluster = _open(folder)
    seed.fill(Listener(cluster).with_accounts().cluster, RACKS, MARKUP, minutes=5)
    cluster.store.close()
    return folder


@pytest.fixture
def room(seeded, tmp_path, cheap_hashes):
    """The admin application on its own copy of a full store."""
    shutil.copytree(seeded, tmp_path / "room")
    cluster = _open(tmp_path / "room")
    yield Listener(cluster)
    cluster.store.close()
