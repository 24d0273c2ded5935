"""Where a node's own records and a restored store disagree, and what the store would do about each."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection

from llmgw.control.restore.found import adoptable
from llmgw.control.slurm.snapshot import GONE, ClusterSnapshot
from llmgw.proto.reports import NodeReport
from llmgw.proto.restore import Difference
from llmgw.proto.slurm import OWNER as SLURM
from llmgw.proto.slurm_node import DesiredSetup, ObservedState, SlurmReport
from llmgw.store import claims, models, nodes, replicas, restores
from llmgw.store.restores import HeldReport
from llmgw.util.readable import count, format_moment

_Found = Iterator[tuple[str, str]]
"""What differs, and what confirming does."""


def differences(db: Connection, held: Sequence[HeldReport]) -> list[Difference]:
    heard = [(each, each.report) for each in held if each.report]
    if not heard:
        return []
    snapshot, kept, found = ClusterSnapshot.read(db), set(adoptable(db, held)), []
    # An operator who adds a node after the restore knows that it has a new certificate.
    expected = restores.keys_issued_since(db)
    for each, report in heard:
        node, slurm = snapshot.nodes.get(each.node), report.slurm or SlurmReport()
        setup = snapshot.desired_setup(each.node)
        kinds = {
            "node": iter(()) if each.key in expected else _node(node, each.key),
            "replica": _replicas(db, each.node, report, kept),
            "engine": _engines(node, report),
            "lend": _lend(db, snapshot, each.node, slurm.tenancy or ObservedState()),
            "user": _users(setup, slurm),
            "slurm": _files(setup, slurm),
        }
        found += [
            Difference.model_validate({"node": each.node, "kind": kind, "what": what, "then": then})
            for kind, pairs in kinds.items()
            for what, then in pairs
        ]
    return found


def _node(node: nodes.Node | None, key: str | None) -> _Found:
    if node is None:
        yield "it joined after the backup", "it joins again, without the labels and claims it was given"
    elif node.key != key:
        yield "it was added again after the backup", "its earlier certificate is revoked"


def _replicas(db: Connection, node: str, report: NodeReport, kept: set[str]) -> _Found:
    shards, stored = report.shards or {}, {each.id: each for each in replicas.on_node(db, node)}
    for id, shard in sorted(shards.items()):
        if id not in stored:
            then = _fate_of_kept(db, shard.model) if id in kept else "it is stopped"
            yield f"replica {id} of {shard.model} is newer than the backup", then
        elif stored[id].phase not in replicas.ACTIVE:
            yield f"replica {id} of {shard.model} runs, and the store has it stopping", "it is stopped"
    for id, replica in stored.items():
        started = any(shard.status for shard in replica.shards if shard.node == node)
        if id not in shards and started and replica.phase in replicas.ACTIVE:
            yield (
                f"replica {id} of {replica.model} has gone since",
                "another is started, if its model wants one",
            )
    for claim in claims.on_node(db, node) if shards else ():
        # No ledger shows that a drain was called off, and its deadline may be long past.
        if claim.effect == "drain":
            yield f"it has replicas, and the store has a drain by {claim.owner}", "they are moved or stopped"


def _fate_of_kept(db: Connection, model: str) -> str:
    """A model that was scaled up since shrinks again, so not every replica gets a successor."""
    wanted = models.require(db, model).wanted
    return f"it is stopped once {model} has the {count(wanted, 'replica')} that the store wants"


def _engines(node: nodes.Node | None, report: NodeReport) -> _Found:
    for name, has in sorted((report.engines or {}).items()):
        had = node.engines.get(name) if node else None
        if had and not has.supplied and (has.version, has.build) != (had.version, had.build):
            what = f"it has {name} {has.version} ({has.build}), and had {had.version} ({had.build})"
            yield what, "it gets the one that the restored settings choose"


def _fate_of_jobs(db: Connection, snapshot: ClusterSnapshot, node: str) -> str:
    if snapshot.settings.controller is None:
        return "Slurm is off in the store, so its jobs are lost unless `llmgw ctl slurm enable` comes first"
    ends = [(c.deadline, c.owner) for c in claims.on_node(db, node) if c.deadline and c.owner != SLURM]
    if not ends:
        return "it is taken back once its jobs have ended"
    deadline, owner = min(ends)
    return (
        f"it is taken back, and its jobs are requeued from {format_moment(deadline)} for the drain by {owner}"
    )


def _lend(db: Connection, snapshot: ClusterSnapshot, node: str, seen: ObservedState) -> _Found:
    member = snapshot.members.get(node)
    lent = member is not None and member.phase != "llmgw"
    asked = member.posture.number if member and member.posture else -1
    if seen.slurm_has_it and not lent:
        yield "it was lent to Slurm after the backup", _fate_of_jobs(db, snapshot, node)
    elif member and member.phase == "lent" and not seen.slurm_has_it:
        yield "it was taken back from Slurm after the backup", "it is lent again"
    elif member and lent and seen.number is not None and seen.number > asked:
        then = f"it is {member.phase} as in the backup, whose deadline may requeue its jobs"
        yield "its lend was changed after the backup", then


def _users(setup: DesiredSetup | None, report: SlurmReport) -> _Found:
    if setup is None or setup.users is None or report.accounts is None:
        return
    wanted = {user.login: user.uid for user in setup.users.users if not user.locked}
    active = {user.login: user.uid for user in report.accounts if not user.locked}
    if other := sorted(login for login, uid in active.items() if wanted.get(login, uid) != uid):
        yield f"it has users with another uid than the store's: {', '.join(other)}", "they are locked there"
    if newer := sorted(active.keys() - wanted.keys()):
        yield f"it has users that the backup lacks: {', '.join(newer)}", "they are locked; their files stay"
    if gone := sorted(wanted.keys() - active.keys()):
        yield f"the backup has users that it has locked or lacks: {', '.join(gone)}", "they can log in"


def _files(setup: DesiredSetup | None, report: SlurmReport) -> _Found:
    if (report.applied or report.tried or GONE) == (setup.digest if setup else GONE):
        return
    if setup is None:
        yield (
            "it was set up for Slurm after the backup",
            "the daemons and mounts that llmgw set up are stopped",
        )
    else:
        yield "its Slurm files, shared path or users' keys are not the backup's", "they are rewritten"
