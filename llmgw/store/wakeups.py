"""Which change wakes which operation.

The store's functions say what they have changed, and `WAKES` says who must hear of it. So a command only
writes, and a workflow that comes to read something new needs one more entry here. The wake-up is in the
change's own transaction, and is rolled back with it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, select

from llmgw.proto.calls import RECONCILE, SLURM_CLUSTER, Ref, install_ref, replica_ref
from llmgw.proto.events import SYSTEM
from llmgw.proto.maintenance import HOLD, drain_ref, hold_ref
from llmgw.proto.names import ENGINES
from llmgw.proto.onboarding import onboard_ref
from llmgw.proto.removal import removal_ref
from llmgw.proto.replacing import REBALANCE, restart_ref
from llmgw.proto.rolls import ROLL
from llmgw.proto.slurm import handover_ref, schedule_ref
from llmgw.proto.slurm_auto import AUTO
from llmgw.proto.staging import stage_ref
from llmgw.proto.turns import OWNERS, turn_ref
from llmgw.store import bulk, generations
from llmgw.store.tables import claims, machines, replicas, shards, slurm_members


class Changed(Enum):
    """What has changed. The comments say what the subject given with it is."""

    # A node.
    MACHINE = auto()
    PRESENCE = auto()
    LABELS = auto()
    BUILD_CHOICE = auto()
    GPUS_FREED = auto()
    SLURM_REPORT = auto()
    SLURM_ACCESS = auto()
    SLURM_LEFT = auto()
    # NODE/OWNER.
    CLAIM = auto()
    DRAIN_ENDED = auto()
    TURN_ENDED = auto()
    # NODE/ENGINE.
    INSTALL_TARGET = auto()
    INSTALL_ENDED = auto()
    # A replica.
    RESERVATION = auto()
    REPLICA = auto()
    ENGINE_STATE = auto()
    READINESS = auto()
    LEAVING = auto()
    # A model.
    MODEL = auto()
    MODEL_DELETED = auto()
    PEAK = auto()
    # A domain.
    HOLD = auto()
    BOOKING = auto()
    # A schedule.
    SCHEDULE_DELETED = auto()
    # None.
    ACCOUNTS = auto()
    CONTAINERS = auto()
    LENDING_TERMS = auto()
    LOST_FILES = auto()
    MARKS = auto()
    POWER_BUDGETS = auto()
    SLURM_QUEUE = auto()


class _Start(NamedTuple):
    """An operation to wake even if it has ended."""

    ref: Ref
    author: str


Subjects = Collection[str]
Audience = Callable[[Connection, Subjects], Iterable[Ref | _Start]]
"""Finds, from the subjects of a change, the operations that read what has changed."""

# Built once: building a query costs several times what running it does.
_CLAIMS_ON = select(*claims.c["node", "owner", "effect", "author"]).where(claims.c.node.in_(bulk.SOME))
_NODES_OF = select(shards.c.node).where(shards.c.replica.in_(bulk.SOME))
_RESERVED_ON = (
    select(shards.c.replica)
    .join_from(shards, replicas, shards.c.replica == replicas.c.id)
    .where(shards.c.node.in_(bulk.SOME), replicas.c.reserved)
)
_ADDRESSES_OF = select(machines.c.address).where(machines.c.node.in_(bulk.SOME))
_MODELS_OF_MARKED = select(replicas.c.model).where(replicas.c.id.in_(bulk.SOME), replicas.c.mark.is_not(None))
_MEMBERS = select(slurm_members.c.node)
_SOME_MEMBERS = _MEMBERS.where(slurm_members.c.node.in_(bulk.SOME))


def _nodes(subjects: Subjects) -> set[str]:
    return {subject.partition("/")[0] for subject in subjects}


def _found(db: Connection, query: Select[Any], subjects: Subjects) -> set[str]:
    return {value for (value,) in bulk.rows(db, query, subjects)}


def _planner(_: Connection, __: Subjects) -> list[_Start]:
    """Its generation is the fleet's revision, so a plan from before the change no longer commits whole."""
    return [_Start(RECONCILE, SYSTEM)]


def _slurm_cluster(_: Connection, __: Subjects) -> list[Ref]:
    return [SLURM_CLUSTER]


def _slurm_auto(_: Connection, __: Subjects) -> list[Ref]:
    return [AUTO]


def _its(ref_of: Callable[[str], Ref]) -> Audience:
    return lambda _, subjects: map(ref_of, subjects)


def _handover(_: Connection, subjects: Subjects) -> list[Ref]:
    return [handover_ref(node) for node in _nodes(subjects)]


def _every_handover(db: Connection, _: Subjects) -> list[Ref]:
    return [handover_ref(node) for node in db.scalars(_MEMBERS)]


def _roll(_: Connection, __: Subjects) -> list[Ref]:
    return [ROLL]


def _turns(_: Connection, subjects: Subjects) -> list[Ref]:
    return [turn_ref(node, owner) for node in _nodes(subjects) for owner in OWNERS]


def _onboarding(db: Connection, subjects: Subjects) -> list[Ref]:
    return [onboard_ref(address) for address in _found(db, _ADDRESSES_OF, _nodes(subjects))]


def _removal(_: Connection, subjects: Subjects) -> list[Ref]:
    return [removal_ref(node) for node in _nodes(subjects)]


def _installs(_: Connection, nodes: Subjects) -> list[Ref]:
    return [install_ref(node, engine) for node in nodes for engine in ENGINES]


def _replicas_on_node(db: Connection, subjects: Subjects) -> list[Ref]:
    return [replica_ref(id) for id in _found(db, _RESERVED_ON, _nodes(subjects))]


def _owners_drain(_: Connection, subjects: Subjects) -> Iterator[Ref]:
    for subject in subjects:
        node, _slash, owner = subject.partition("/")
        yield drain_ref(node, owner)


def _holds_of(owners: set[str]) -> list[Ref]:
    return [hold_ref(owner.removeprefix(HOLD)) for owner in owners if owner.startswith(HOLD)]


def _owners_hold(_: Connection, subjects: Subjects) -> list[Ref]:
    return _holds_of({subject.partition("/")[2] for subject in subjects})


def _holds_on_node(db: Connection, subjects: Subjects) -> list[Ref]:
    return _holds_of({claim.owner for claim in bulk.rows(db, _CLAIMS_ON, _nodes(subjects))})


def _claimants(db: Connection, nodes: Subjects) -> Iterator[Ref | _Start]:
    """The drains, holds and handovers that go by what runs on nodes which are out of service."""
    owners = set()
    for node, owner, effect, author in bulk.rows(db, _CLAIMS_ON, nodes):
        # A drain that has ended must take up a replica that the node brings back.
        yield _Start(drain_ref(node, owner), author) if effect == "drain" else drain_ref(node, owner)
        yield handover_ref(node)
        owners.add(owner)
    yield from _holds_of(owners)


def _claimants_of_its_nodes(db: Connection, ids: Subjects) -> Iterator[Ref | _Start]:
    return _claimants(db, _found(db, _NODES_OF, ids))


def _replacers(db: Connection, ids: Subjects) -> list[Ref]:
    marked = _found(db, _MODELS_OF_MARKED, ids)
    return [REBALANCE, *map(restart_ref, marked)] if marked else []


def _claimants_of_a_member(db: Connection, nodes: Subjects) -> Iterable[Ref | _Start]:
    """No other node has Slurm's jobs."""
    return _claimants(db, _found(db, _SOME_MEMBERS, nodes))


WAKES: dict[Changed, tuple[Audience, ...]] = {
    Changed.MACHINE: (_planner, _installs, _replicas_on_node, _slurm_cluster, _handover, _turns, _onboarding),
    Changed.PRESENCE: (_planner, _claimants, _slurm_cluster, _slurm_auto, _turns, _onboarding, _removal),
    Changed.LABELS: (_planner, _handover),
    Changed.BUILD_CHOICE: (_planner, _replicas_on_node, _onboarding),
    Changed.GPUS_FREED: (_claimants,),
    Changed.SLURM_REPORT: (_handover, _claimants_of_a_member, _removal),
    Changed.SLURM_ACCESS: (_claimants, _turns),
    Changed.SLURM_LEFT: (_handover, _removal),
    Changed.SLURM_QUEUE: (_slurm_auto,),
    # A replica that is already stopping must learn of a deadline.
    Changed.CLAIM: (
        _planner,
        _owners_drain,
        _owners_hold,
        _handover,
        _replicas_on_node,
        _slurm_auto,
        _turns,
        _removal,
    ),
    Changed.DRAIN_ENDED: (_owners_hold, _turns, _removal),
    Changed.TURN_ENDED: (_roll, _holds_on_node),
    Changed.INSTALL_TARGET: (_planner,),
    Changed.INSTALL_ENDED: (_planner, _replicas_on_node, _onboarding),
    Changed.RESERVATION: (_planner,),
    Changed.REPLICA: (_planner, _its(replica_ref), _claimants_of_its_nodes, _replacers),
    Changed.ENGINE_STATE: (_its(replica_ref),),
    Changed.READINESS: (_planner,),
    Changed.LEAVING: (_claimants_of_its_nodes, _replacers),
    Changed.MODEL: (_planner, _slurm_auto),
    Changed.PEAK: (_slurm_auto,),
    Changed.MODEL_DELETED: (_planner, _its(stage_ref)),
    Changed.HOLD: (_planner, _its(hold_ref)),
    # A lent node is reserved in Slurm from the time of a booking that covers it.
    Changed.BOOKING: (_every_handover,),
    Changed.MARKS: (_planner,),
    Changed.POWER_BUDGETS: (_planner, _slurm_auto),
    Changed.SCHEDULE_DELETED: (_its(schedule_ref),),
    Changed.ACCOUNTS: (_slurm_cluster,),
    Changed.LENDING_TERMS: (_slurm_auto,),
    Changed.CONTAINERS: (_every_handover,),
    # Nodes get the list with their desired state, which is read again when the fleet's revision changes.
    Changed.LOST_FILES: (_planner,),
}


def notify(db: Connection, change: Changed, subject: str = "") -> None:
    """Only the store's own functions call this, once they have written the change."""
    notify_all(db, change, [subject])


def notify_all(db: Connection, change: Changed, subjects: Subjects) -> None:
    """With no more statements for many subjects than for two."""
    woken, by_author = set(), defaultdict(list)
    for audience in WAKES[change] if subjects else ():
        for each in audience(db, subjects):
            if isinstance(each, _Start):
                by_author[each.author].append(each.ref)
            else:
                woken.add(each.id)
    for author, refs in by_author.items():
        generations.start(db, refs, author)
    generations.wake(db, woken)


def anything_may_have_changed(db: Connection) -> None:
    """After a restore, a jump of the clock, or a server's freeze."""
    generations.start(db, [RECONCILE], SYSTEM)
    generations.wake_all(db)
