"""The steps of `node add` that need only the store."""

import asyncio
import time

from sqlalchemy import Connection

from llmgw.activities.control.operations import read_intent
from llmgw.activities.control.signals import AUTHOR
from llmgw.activities.support import Waiting, implements
from llmgw.control import installs
from llmgw.control.cluster import Cluster
from llmgw.control.nodes import onboarding
from llmgw.control.nodes.membership import state_of
from llmgw.engines.builds import runs_on_cpu
from llmgw.proto import onboarding as calls
from llmgw.proto.calls import Ref
from llmgw.proto.onboarding import AGENT_UNIT, FabricAnswer, FabricCase, FabricChoice, OnboardIntent, Session
from llmgw.store import claims, nodes, replicas
from llmgw.util.errors import Refused
from llmgw.util.readable import format_duration

POLL = 0.25


def _journal(session: Session) -> str:
    return f"read its journal with `journalctl -u {AGENT_UNIT} -n 50` on {session.onboarding.address}"


class Joining:
    """The activities of `OnboardNode` that any server can run."""

    def __init__(self, cluster: Cluster) -> None:
        self._store = cluster.store
        self._config = cluster.config

    @implements(calls.READ_ONBOARDING)
    async def read_onboarding(self, ref: Ref) -> OnboardIntent:
        def read(db: Connection, generation: int) -> OnboardIntent:
            if intent := onboarding.under_way(db, ref.subject):
                # A URL may hold a password, so it stays out of the history. The install reads it from the store.
                options = intent.options.model_copy(update={"releases": None})
                intent = intent.model_copy(update={"options": options})
            return OnboardIntent(generation=generation, onboarding=intent)

        return await read_intent(self._store, ref, read)

    @implements(calls.CHOOSE_FABRICS)
    async def choose_fabrics(self, case: FabricCase) -> FabricChoice:
        return await self._store.write(onboarding.choose_fabrics, case)

    @implements(calls.NAME_FABRICS)
    async def name_fabrics(self, answer: FabricAnswer) -> None:
        await self._store.write(onboarding.name_fabrics, AUTHOR, answer)

    @implements(calls.AWAIT_JOIN)
    async def await_join(self, session: Session) -> None:
        """The time starts again with each attempt, since the agent cannot join a server that is down."""
        patience = self._config.timings.join
        deadline = time.monotonic() + patience
        # A node that is added again is listed already, and its old agent may still be reporting.
        while not (
            (node := await self._store.read(nodes.get, session.config.node))
            and node.machine.setup == session.onboarding.run
        ):
            if time.monotonic() > deadline:
                raise Refused(
                    f"the agent has not joined in {format_duration(patience)}; {_journal(session)}. "
                    f"It must be able to reach {' or '.join(session.config.servers)}"
                )
            await asyncio.sleep(POLL)

    @implements(calls.AWAIT_ENGINES)
    async def await_engines(self, session: Session) -> str:
        if (summary := await self._store.read(self._engines_settled, session)) is None:
            raise Waiting("the engines")
        return summary

    def _engines_settled(self, db: Connection, session: Session) -> str | None:
        node = nodes.require(db, session.config.node)
        engines = installs.states(self._config, node, installs.by_id(db))
        awaited = [
            e for name, e in engines.items() if runs_on_cpu(name) or session.onboarding.options.wait_for_all
        ]
        if failed := [engine.detail for engine in awaited if engine.state == "failed"]:
            raise Refused(f"{node.id} has joined, but {'; '.join(failed)}")
        if any(engine.state == "installing" for engine in awaited):
            if node.presence == "lost":
                raise Refused(f"{node.id} joined, and then went silent; {_journal(session)}")
            return None
        listed = "".join(f"; {name} {engine.state}" for name, engine in engines.items())
        state = state_of(node, claims.on_node(db, node.id), busy=bool(replicas.on_node(db, node.id)))
        return f"{node.id} is {state}{listed}"
