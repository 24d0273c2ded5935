"""Installs the makers' wheels of vLLM and SGLang into the test cache, with the code that a node runs.

That code takes locks and keeps a journal, so several processes may ask at once, and a run that was
interrupted goes on where it ended.
"""

import asyncio
from functools import cache

from temporalio.testing import ActivityEnvironment

from llmgw.activities.node.engines import Engines
from llmgw.activities.node.site import Site
from llmgw.artifacts import conda, engine_packages
from llmgw.artifacts.cache import Cache
from llmgw.engines.builds import version_of
from llmgw.host import machine
from llmgw.proto.config import AgentConfig, ServerConfig
from llmgw.proto.installs import Target
from tests.support.places import cache_folder

BUILD = "cu13"


def data_dir(engine):
    """The data folder of a node that has this engine. It outlives the run."""
    path = cache_folder() / "real-engines" / engine
    path.mkdir(parents=True, exist_ok=True)
    return path


def download(engine):
    """Brings the packages of the engine's default version into the test cache, as a server does."""
    target = Target(
        engine=engine,
        version=version_of(engine, BUILD, None),
        build=BUILD,
        platform=conda.host_platform(),
        glibc=machine.glibc_version(),
    )
    return engine_packages.fetch(Cache(cache_folder()), ServerConfig(), target, lambda _: None)


@cache
def prefix(engine):
    """The folder that the engine is installed in. The first call on a machine takes minutes."""
    config = AgentConfig(
        node="tests", servers=["127.0.0.1"], data_dir=data_dir(engine), cache_dir=cache_folder()
    )
    site = Site(config)
    unpacked = asyncio.run(ActivityEnvironment().run(Engines(site).install_engine, download(engine)))
    return site.installs.prefix(engine, unpacked.prefix)
