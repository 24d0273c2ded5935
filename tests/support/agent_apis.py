"""Several servers' agent APIs on one PostgreSQL, in this process. No loop beats or reads the store."""

import os
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace
from unittest.mock import patch

from llmgw.config.server import ServerConfig
from llmgw.control import servers
from llmgw.server import invitations
from llmgw.server.agent_api.server import AgentApi
from llmgw.server.state import open_state
from llmgw.server.upstream import Upstream
from tests.support.cluster import free_port
from tests.support.pki import credentials_for


@asynccontextmanager
async def agent_apis(folder, url, *temporals):
    """One for each `temporal` setting. Each has its `Cluster`'s fields, and `node`, a certificate for n1."""
    made = []
    async with AsyncExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, LLMGW_CACHE=""))
        stack.enter_context(patch("llmgw.store.servers.DOWN_AFTER", 3600))
        stack.enter_context(patch("llmgw.server.agent_api.guard.STALE_AFTER", 3600))
        for number, temporal in enumerate(temporals):
            config = ServerConfig(
                state_dir=folder / f"server{number}",
                cache_dir=folder / f"cache{number}",
                agent_listen=f"127.0.0.1:{free_port()}",
                store=url,
                temporal=temporal,
            )
            if made:
                with invitations.opened(invitations.invite(made[0].config), url, config, folder) as contents:
                    invitations.write_secrets(contents, config)
            cluster = open_state(config)
            stack.callback(cluster.store.close)
            await cluster.store.write(servers.enter, config)
            agent_api = AgentApi(cluster, Upstream(config.temporal))
            stack.push_async_callback(agent_api._link.close)
            await agent_api.open()
            stack.push_async_callback(agent_api._server.stop, None)
            node = credentials_for(cluster.authority, folder / f"node{number}", "node", "n1")
            made.append(
                SimpleNamespace(**vars(cluster), agent_api=agent_api, address=config.agent_listen, node=node)
            )
        yield made
