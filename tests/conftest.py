import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import settings

from tests.support.places import cache_folder

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell's `&` hands SIGINT over as ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Only one of the first three needs the hosts' system. On a fresh machine the others would idle while it is built.
FIRST = ["hosts/node_life", "system/up", "system/moves", "hosts/slurm", "hosts/node_add", "chaos/short_run"]
FIRST += ["real_engines/serving", "real_engines/model_files", "real_engines/coding_agent"]


def _no_skips_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"CI is set, so nothing may be skipped. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))


def _runs_a_real_engine(item):
    return any(mark.name in ("vllm", "sglang") for mark in item.iter_markers())


def pytest_itemcollected(item):
    if _runs_a_real_engine(item):
        item.add_marker(pytest.mark.real)
        # Whichever of them comes first downloads and installs the engine.
        item.add_marker(pytest.mark.timeout(3600))


def pytest_collection_modifyitems(items):
    """Files run side by side. With the long ones first, no worker is left alone with one at the end."""

    def place(item):
        folder = item.path.parent.name
        name = f"{folder}/{item.path.stem.removeprefix('test_')}"
        return FIRST.index(name) if name in FIRST else len(FIRST) + (folder not in ("hosts", "system"))

    # The real engines take every core that they can get, which would starve a cluster beside them.
    items.sort(key=lambda item: (_runs_a_real_engine(item), place(item)))


@pytest.fixture(scope="session")
def shared_cache():
    """The download cache that real tests share. It outlives the run, so that only the first one downloads."""
    return cache_folder()


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import Postgres

    with Postgres() as server:
        yield server


def pytest_generate_tests(metafunc):
    marks = {"store": [pytest.mark.real], "control": [pytest.mark.real, pytest.mark.long]}
    if "store_url" in metafunc.fixturenames and (folder := metafunc.definition.path.parent.name) in marks:
        both = ["sqlite", pytest.param("postgresql", marks=marks[folder])]
        metafunc.parametrize("store_url", both, indirect=True)


@pytest.fixture
def store_url(request):
    """None for SQLite. The tests in `store` and `control` run on both databases."""
    if getattr(request, "param", "sqlite") == "sqlite":
        yield None
    else:
        with request.getfixturevalue("postgres").blank_store() as url:
            yield url


@pytest.fixture(scope="session")
def blank_state(tmp_path_factory):
    from llmgw.config.server import ServerConfig
    from llmgw.server.state import open_state

    folder = tmp_path_factory.mktemp("blank")
    open_state(ServerConfig(state_dir=folder / "state", cache_dir=folder / "cache")).store.close()
    return folder / "state"


@pytest.fixture
def server_settings():
    """More of server.yaml, for a folder of tests to override."""
    return {}


@pytest.fixture
def cheap_hashes(monkeypatch):
    from argon2 import PasswordHasher

    from llmgw.security import passwords

    monkeypatch.setattr(passwords, "_hasher", PasswordHasher(time_cost=1, memory_cost=8, parallelism=1))


@pytest.fixture
def state(tmp_path, monkeypatch, store_url, blank_state, server_settings):
    """A server's state, with no process running on it. On SQLite it is a copy, which saves the migrations."""
    from llmgw.config.server import ServerConfig
    from llmgw.server.state import open_state

    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path / "cache"))
    if store_url is None:
        shutil.copytree(blank_state, tmp_path / "state", dirs_exist_ok=True)
    cluster = open_state(ServerConfig(state_dir=tmp_path / "state", store=store_url, **server_settings))
    yield cluster
    cluster.store.close()


@pytest.fixture
def db(state):
    with state.store.writing() as connection:
        yield connection


@pytest.fixture
def disk(tmp_path):
    """A file system of 2 MiB and 200 files."""
    if os.geteuid() != 0:
        pytest.skip("only root can mount a small disk")
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,nr_inodes=200", "tmpfs", folder], check=True)
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
