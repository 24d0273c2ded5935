"""Fixtures for the tests of the admin listener, which need many states and do not test how one is made."""

import shutil

import pytest
from argon2 import PasswordHasher

from llmgw.config.server import ServerConfig
from llmgw.security import passwords
from llmgw.server.state import open_state


@pytest.fixture(scope="session")
def blank(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blank")
    open_state(ServerConfig(state_dir=folder / "state", cache_dir=folder / "cache")).store.close()
    return folder / "state"


@pytest.fixture
def settings():
    """More of server.yaml, for a folder of tests to override."""
    return {}


@pytest.fixture
def state(blank, settings, tmp_path, monkeypatch):
    """A copy, which saves running the migrations."""
    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path / "cache"))
    cluster = open_state(ServerConfig(state_dir=shutil.copytree(blank, tmp_path / "state"), **settings))
    yield cluster
    cluster.store.close()


@pytest.fixture
def cheap_hashes(monkeypatch):
    monkeypatch.setattr(passwords, "_hasher", PasswordHasher(time_cost=1, memory_cost=8, parallelism=1))
