"""The steps that the server itself takes to bring Slurm to its settings. `SlurmCluster` chooses their order.

Those that are prepared on a snapshot do nothing if that has been overtaken, and the workflow then reads again.
"""

from collections.abc import Callable, Iterable

from sqlalchemy import Connection

from llmgw.control.slurm import munge_key
from llmgw.control.slurm.snapshot import ClusterSnapshot, machines_of
from llmgw.control.slurm.summary import describe
from llmgw.proto.calls import SLURM_CLUSTER
from llmgw.proto.files import Blob
from llmgw.proto.slurm_calls import ClusterStatus
from llmgw.proto.slurm_node import ContainerFiles
from llmgw.store import events, operations, slurm
from llmgw.store.decisions import Change


def blobs_of(files: Iterable[ContainerFiles]) -> list[Blob]:
    return [blob for each in files for blob in (each.enroot, each.enroot_caps, each.pyxis) if blob]


def grant_files(db: Connection) -> None:
    settings = slurm.settings(db)
    digests = {blob.sha256 for blob in blobs_of(settings.container_files.values())}
    operations.grant(db, SLURM_CLUSTER.id, machines_of(settings, slurm.member_ids(db)), digests)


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
        grant_files(db)


def forget_lost_files(db: Connection, cached: Callable[[Blob], bool]) -> None:
    """So that they are fetched again, after the cache was emptied or the store restored elsewhere."""
    known = slurm.settings(db).container_files
    kept = {kind: files for kind, files in known.items() if all(map(cached, blobs_of([files])))}
    if kept != known:
        slurm.configure(db, container_files=kept, containers_error="")


def turn_off(db: Connection) -> None:
    if not slurm.settings(db).disabling or slurm.member_ids(db):
        return
    settings = slurm.configure(
        db, controller=None, disabling=False, all_nodes=False, names={}, pyxis_loaded=False
    )
    events.record(db, operations.SYSTEM, "Slurm is disabled")
    if not settings.existing:
        munge_key.change(db, machines=0)
        slurm.configure(db, key_from=0)


def _if_current(snapshot: ClusterSnapshot, due: bool, step: Change[object]) -> Change[None]:
    def change(db: Connection) -> None:
        if due and slurm.settings(db) == snapshot.settings and slurm.members(db) == snapshot.members:
            step(db)

    return change


def prepare_key_change(db: Connection) -> Change[None]:
    snapshot = ClusterSnapshot.read(db)
    return _if_current(
        snapshot, snapshot.key_can_change, lambda db: munge_key.change(db, len(snapshot.machines))
    )


def prepare_pyxis(db: Connection) -> Change[None]:
    snapshot = ClusterSnapshot.read(db)
    return _if_current(snapshot, snapshot.can_load_pyxis, lambda db: slurm.configure(db, pyxis_loaded=True))


def prepare_hardware(db: Connection) -> Change[None]:
    snapshot = ClusterSnapshot.read(db)

    def confirm(db: Connection) -> None:
        for member in snapshot.hardware_applied:
            slurm.save(db, member, line_pending=False)

    return _if_current(snapshot, bool(snapshot.hardware_applied), confirm)


def read(db: Connection, generation: int) -> ClusterStatus:
    snapshot = ClusterSnapshot.read(db)
    settings = snapshot.settings
    return ClusterStatus(
        generation=generation,
        words=describe(snapshot),
        facts={"Controller": settings.controller or "", "To see each machine": "`llmgw ctl slurm status`"},
        ended=settings.controller is None and not snapshot.behind,
        behind=snapshot.due,
        needs_files=snapshot.needs_files,
        files_failed=bool(settings.containers_error) and not settings.containers_error_passes,
        can_turn_off=settings.disabling and not snapshot.members,
        can_change_key=snapshot.key_can_change,
        can_load_pyxis=snapshot.can_load_pyxis,
        hardware_applied=bool(snapshot.hardware_applied),
    )
