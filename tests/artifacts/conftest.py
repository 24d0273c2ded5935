import os

import pytest

from llmgw.artifacts.cache import Cache
from tests.support.hub import StandInHub


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


@pytest.fixture
def hub(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name in ("HF_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name)
    with StandInHub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture(params=["file", "shared", "hf"])
def source_of(request, hub):
    """Makes a source of a folder, in each scheme."""

    def source_of(folder):
        if request.param != "hf":
            return f"{request.param}:{folder}"
        hub.add(f"org/{folder.name}", folder)
        return f"hf:org/{folder.name}"

    return source_of
