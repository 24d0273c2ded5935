"""Installs the makers' wheels of vLLM and SGLang into the test cache, by having llmgw install them on a node.

The node's data folder outlives the run, so the tests that serve use the install that the test of installing made.
llmgw keeps a journal of what it has unpacked, so a run that was interrupted goes on where it ended.
"""

import tempfile
from functools import cache
from pathlib import Path

import yaml

from llmgw.artifacts import conda, engine_packages
from llmgw.artifacts.cache import Cache
from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.engines.builds import version_of
from llmgw.host import machine
from llmgw.proto.installs import Target
from llmgw.util.files import locked, write_atomic
from tests.support.cluster import Cluster
from tests.support.nvidia import NvidiaSmi, gpus
from tests.support.places import cache_folder
from tests.support.waiting import until

BUILD = "cu13"
SECONDS = 3000


def folder(engine):
    """Where everything about this engine is kept between runs."""
    path = cache_folder() / "real-engines" / engine
    path.mkdir(parents=True, exist_ok=True)
    return path


def target(engine):
    return Target(
        engine=engine,
        version=version_of(engine, BUILD, None),
        build=BUILD,
        platform=conda.host_platform(),
        glibc=machine.glibc_version(),
    )


def download(engine):
    """Only fetches the packages. CI does this ahead of time, beside other tests."""
    engine_packages.fetch(Cache(cache_folder()), ServerConfig(), target(engine), lambda _: None)


@cache
def prefix(engine):
    """The folder that the engine is installed in. The first call on a machine takes minutes."""
    if not _installed(engine):
        with locked(_lock(engine)):
            if not _installed(engine):
                _install_on_a_node(engine)
    return _installed(engine)


def install_on_a_node(engine):
    """Has a cluster install the engine, and returns the install's operation and the node's view of the engine."""
    with locked(_lock(engine)):
        return _install_on_a_node(engine)


def _lock(engine):
    return folder(engine).with_suffix(".lock")


def _record(engine):
    return folder(engine) / "engines" / f"{target(engine).version}.txt"


def _installed(engine):
    record = _record(engine)
    if (
        record.exists()
        and (path := Path(record.read_text())).is_relative_to(folder(engine))
        and path.exists()
    ):
        return path
    return None


def _install_on_a_node(engine):
    data_dir = folder(engine)
    # The node's files name the last run's cluster. Only its installs are kept.
    for path in data_dir.iterdir():
        if path.is_file():
            path.unlink()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(
            Path(scratch, "cluster"), cache_folder(), engines={engine: {}}, package_index=None
        ) as cluster,
    ):
        smi = NvidiaSmi(Path(scratch, "nvidia-smi"), gpus(1))
        cluster.start_server()
        cluster.issue("n1", nvidia_smi=str(smi.path), disable_engines=["llamacpp"])
        config = cluster.node_dir("n1") / "agent.yaml"
        settings = yaml.safe_load(config.read_text()) | {"data_dir": str(data_dir), "pki": "pki"}
        config.write_text(yamlfile.dump(settings))
        cluster.start_agent("n1")

        def ended():
            view = cluster.node("n1").get("engines", {}).get(engine)
            return view and view["state"] != "installing" and view

        view = until(ended, f"the install of {engine}", SECONDS)
        operation = cluster.get(f"/operations/install/n1/{engine}")
    # The proof comes last, and cannot pass on a GPU that is made up.
    assert "computing on GPU 0" in view["detail"], view
    newest = max(
        data_dir.glob(f"engines/{engine}/{target(engine).version}-*"), key=lambda p: p.stat().st_mtime
    )
    write_atomic(_record(engine), str(newest), 0o644)
    return operation, view
