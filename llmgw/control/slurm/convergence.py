"""The steps that the server itself takes to bring Slurm to its settings."""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection

from llmgw.control.slurm import munge_key
from llmgw.control.slurm.snapshot import ClusterSnapshot, machines_of
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.slurm import ClusterIntent
from llmgw.proto.slurm_node import (
    ContainerFiles,
)
from llmgw.store import events, operations, slurm
from llmgw.store.decisions import Change


def _digests(files: Iterable[ContainerFiles]) -> set[str]:
    return {blob.sha256 for each in files for blob in (each.enroot, each.enroot_caps, each.pyxis) if blob}


def _grant(db: Connection) -> None:
    settings = slurm.settings(db)
    machines = machines_of(settings, slurm.member_ids(db))
    operations.grant(db, SLURM_CLUSTER.id, machines, _digests(settings.container_files.values()))


def keep_files(
    db: Connection, kind: str, digests: dict[str, str], outcome: ContainerFiles | str, passes: bool = False
) -> None:
    """`outcome` is the files or the error. One for digests that have been replaced since says nothing.

    An error `passes` if waiting may mend it.
    """
    settings = slurm.settings(db)
    if settings.digests != digests:
        return
    if isinstance(outcome, str):
        slurm.configure(db, containers_error=outcome, containers_error_passes=passes)
    else:
        slurm.configure(db, container_files=settings.container_files | {kind: outcome})
        # With the setups that name them: a machine that is converging may ask at any moment.
        _grant(db)


def forget_lost_files(db: Connection, cached: Callable[[str], bool]) -> None:
    """So that they are fetched again, after the cache was emptied or the store restored elsewhere."""
    known = slurm.settings(db).container_files
    if (
        kept := {kind: files for kind, files in known.items() if all(map(cached, _digests([files])))}
    ) != known:
        slurm.configure(db, container_files=kept, containers_error="")


def _disable(db: Connection) -> None:
    if slurm.member_ids(db):
        return
    settings = slurm.configure(
        db, controller=None, disabling=False, all_nodes=False, names={}, pyxis_loaded=False
    )
    events.record(db, operations.SYSTEM, "Slurm is disabled")
    if not settings.existing:
        munge_key.change(db, machines=0)
        slurm.configure(db, key_from=0)


def _confirm_lines(db: Connection, members: list[slurm.Member]) -> None:
    for seen in members:
        if (member := slurm.member(db, seen.node)) and member.line == seen.line:
            slurm.save(db, member, line_pending=False)


def _next_step(snapshot: ClusterSnapshot) -> Change[object] | None:
    """The next of the steps that need no machine."""
    settings = snapshot.settings
    if settings.disabling and not snapshot.members:
        return _disable
    if snapshot.key_can_change:
        return lambda db: munge_key.change(db, len(snapshot.machines))
    # A plugin that is `required` fails every job on a machine that lacks it.
    if settings.containers and not settings.pyxis_loaded and snapshot.all_have_containers:
        return lambda db: slurm.configure(db, pyxis_loaded=True)
    if settings.controller and snapshot.has_applied(settings.controller):
        applied = [
            each for id, each in snapshot.members.items() if each.line_pending and snapshot.has_applied(id)
        ]
        if applied:
            return lambda db: _confirm_lines(db, applied)
    return None


def prepare_advance(db: Connection) -> Change[ClusterIntent | None]:
    """The change takes a step and gives None. Once no step is left, it says which machines have one to take."""
    snapshot = ClusterSnapshot.read(db)
    settings, step = snapshot.settings, _next_step(snapshot)
    intent = ClusterIntent(
        generation=operations.generation(db, SLURM_CLUSTER.id),
        words=snapshot.in_words(),
        behind=snapshot.due,
        needs_files=snapshot.needs_files,
        files_failed=bool(settings.containers_error) and not settings.containers_error_passes,
        ended=settings.controller is None and not snapshot.behind,
    )

    def advance(db: Connection) -> ClusterIntent | None:
        if step:
            if slurm.settings(db) == settings and slurm.members(db) == snapshot.members:
                step(db)
            return None
        if snapshot.behind:
            _grant(db)
        operations.acknowledge_up_to(db, SLURM_CLUSTER.id, intent.generation)
        return intent

    return advance
