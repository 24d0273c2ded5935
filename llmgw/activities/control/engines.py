"""The server's half of installing an engine."""

from sqlalchemy import Connection

from llmgw.activities.control.downloads import DOWNLOAD_ATTEMPTS, Downloads
from llmgw.activities.support import implements
from llmgw.artifacts import contents, engine_packages
from llmgw.control import installs
from llmgw.control.cluster import Cluster
from llmgw.proto import installs as calls
from llmgw.proto.calls import Ref, install_ref
from llmgw.proto.installs import EnginePackages, InstallIntent, Target, Unsupported
from llmgw.proto.names import engine_named
from llmgw.store import nodes, operations
from llmgw.util.tasks import off_loop


def _give_up(db: Connection, ref: Ref, target: Target, why: str) -> None:
    install = operations.get(db, ref.id)
    if install and install.state == "running" and (attempt := installs.attempt_of(install)).target == target:
        operations.request(db, ref, intent=attempt.model_copy(update={"unsupported": why[:2000]}))


class Engines:
    """The activities of `InstallEngine` that run on a server."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._downloads = Downloads(cluster.store)

    @implements(calls.DECIDE_INSTALL)
    async def decide_install(self, ref: Ref) -> InstallIntent:
        return await self._cluster.store.write(self._decide, ref)

    def _decide(self, db: Connection, ref: Ref) -> InstallIntent:
        id, _, name = ref.subject.partition("/")
        config, node, engine = self._cluster.config, nodes.get(db, id), engine_named(name)
        if node:
            installs.ensure(db, config, node)
        intent = InstallIntent(generation=operations.acknowledge(db, ref.id), node=id)
        view = installs.view_of(db, config, node, engine) if node and engine else None
        update: dict[str, object]
        if node is None or engine is None or view is None:
            update = {"outcome": f"{name} on {id} is no longer wanted"}
            update |= {"failed": node is not None, "cancelled": node is not None}
        elif view.state == "ready":
            update = {"outcome": f"{name} on {id} is ready"}
        elif view.state == "installing":
            update = {"target": installs.attempt_of(operations.get(db, ref.id)).target}
            update["gpu_classes"] = installs.gpu_classes_wanted(db, config, node, engine)
        else:
            # As a failure, so that replicas which wait for the engine stop waiting.
            update = {"outcome": f"{name} is not installed on {id}: {view.detail}", "failed": True}
            update["cancelled"] = installs.is_off(db, config, node, engine)
        return intent.model_copy(update=update)

    @implements(calls.FETCH_ENGINE, give_up_after=DOWNLOAD_ATTEMPTS)
    async def fetch_engine(self, intent: InstallIntent) -> EnginePackages:
        cluster, target = self._cluster, intent.target
        assert target is not None
        ref = install_ref(intent.node, target.engine)
        try:
            packages = await self._downloads.run(
                target.model_dump_json(),
                ref,
                lambda tell: engine_packages.fetch(cluster.cache, cluster.config, target, tell),
            )
        except Unsupported as error:
            await cluster.store.write(_give_up, ref, target, str(error))
            raise

        title = f"{target.engine} {packages.version} ({target.build})"
        used = contents.Contents(source=title, blobs=packages.blobs, engine=(target.engine, packages.version))
        await off_loop(lambda: contents.record(cluster.cache, used))

        def grant(db: Connection) -> None:
            # A fetch that was cancelled must not take the place of its successor's grants.
            if installs.attempt_of(operations.get(db, ref.id)).target == target:
                operations.grant(db, ref.id, [intent.node], {blob.sha256 for blob in packages.blobs})

        await cluster.store.write(grant)
        return packages
