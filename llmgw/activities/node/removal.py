"""The node's half of `node remove --uninstall`.

The agent cannot report its own end. So it leaves that to this module, run as a unit of its own, which waits until
the server has revoked the node's certificate.
"""

import os
import sys
import time
from itertools import cycle

import grpc

from llmgw.activities.support import implements
from llmgw.agent.context import AgentContext
from llmgw.clients.channel import call_once
from llmgw.clients.servers import KnownServers
from llmgw.config import yamlfile
from llmgw.proto import agent_api
from llmgw.proto import removal as calls
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.calls import Ref
from llmgw.proto.onboarding import AGENT_CONFIG
from llmgw.proto.removal import Uninstalled
from llmgw.security.credentials import Credentials
from llmgw.util.errors import Refused
from llmgw.util.tasks import off_loop

ASK_EVERY = 0.5


class Removal:
    """Takes llmgw off this machine."""

    def __init__(self, context: AgentContext) -> None:
        self._context = context

    @implements(calls.UNINSTALL, give_up_after=4)
    async def uninstall(self, _: Ref) -> Uninstalled:
        return Uninstalled(notes=await off_loop(self._uninstall))

    def _uninstall(self) -> list[str]:
        # Not before it is needed, since it loads all of Slurm's part.
        from llmgw.agent import uninstall

        config, book = self._context.config, self._context.runners.ledger.read()
        if book.replicas or book.slurm.has_node:
            raise Refused(f"{config.node} is in use again, so nothing was uninstalled")
        notes = []
        if os.geteuid() == 0 and (config.data_dir / "slurm" / "orders.json").exists():
            uninstall.remove_slurm(config.data_dir / "slurm")
            notes.append("Slurm's packages stay installed, and users' homes and containers stay as they are")
        if config.cache_dir:
            notes.append(f"the cache in {config.cache_dir} stays, since others may use it")
        if self._context.upgradable:
            if not uninstall.has_own_folder(config):
                notes.append(
                    f"in {config.data_dir}, only what is certainly llmgw's is deleted; look at the rest"
                )
            uninstall.start_last_step([sys.executable, "-I", "-m", __name__])
        else:
            notes.append(f"`node add` did not install this agent; stop it, and delete {config.data_dir}")
        return notes


def _wait_until_revoked(config: AgentConfig) -> None:
    for server in cycle(KnownServers(config.servers, config.servers_file).all):
        try:
            call_once(server, Credentials(config.pki_dir), agent_api.SLURM, b"", 5)
        except grpc.RpcError as error:
            if any(each.key == agent_api.REVOKED for each in error.trailing_metadata() or ()):
                return
        time.sleep(ASK_EVERY)


def main() -> None:
    from llmgw.agent import uninstall

    config = yamlfile.parse(
        AGENT_CONFIG.read_bytes(), AgentConfig, name=str(AGENT_CONFIG), folder=AGENT_CONFIG.parent
    )
    _wait_until_revoked(config)
    credentials = Credentials(config.pki_dir)
    uninstall.remove_agent(config, credentials.files)


if __name__ == "__main__":
    main()
