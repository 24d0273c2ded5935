"""A private copy of the fleet's tables, on which a command can be tried without holding up any writer."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, NullPool, create_engine, select

from llmgw.store import tables
from llmgw.store.parsed import unparsed
from llmgw.store.tables import access, events, groups, hearing, peers, power, servers, sso, traffic

_COPIED = (
    tables.bookings,
    tables.claims,
    tables.counters,
    tables.engine_builds,
    tables.holds,
    tables.intent_times,
    tables.labels,
    tables.machines,
    tables.model_versions,
    tables.models,
    tables.nodes,
    tables.operations,
    tables.replicas,
    tables.shards,
    tables.slurm_members,
    tables.slurm_reports,
    tables.slurm_schedules,
    tables.slurm_settings,
    hearing.listeners,
    hearing.punctual_nodes,
    groups.groups,
    peers.offers,
    peers.weight_sets,
    power.power_budgets,
    servers.clock,
    traffic.scaling,
)
_EMPTY = (events.events, events.event_nodes, tables.signals)
"""Commands only add to these. Any other table is absent, so that it cannot be taken for an empty one."""
_OF_ACCESS = (
    access.accounts,
    groups.memberships,
    sso.identities,
    traffic.api_keys,
    traffic.key_allowances,
)
# With no pool, each connection is a database of its own.
_ENGINE = create_engine("sqlite://", poolclass=NullPool, hide_parameters=True)


@contextmanager
def copy_of(db: Connection, *, with_access: bool = False) -> Iterator[Connection]:
    """In memory, and gone at the end.

    `with_access` adds accounts, groups and keys. A change to those clears or adds to many more tables, such as that of
    sessions, so every other table is then there, and empty.
    """
    with _ENGINE.connect() as copy:
        tables.metadata.create_all(copy, None if with_access else (*_COPIED, *_EMPTY), checkfirst=False)
        for table in (*_COPIED, *_OF_ACCESS) if with_access else _COPIED:
            query = select(*unparsed(table))
            if table is tables.operations:
                # A week of these is kept, and commands only wake them.
                query = query.where(table.c.kind != "Replica")
            if rows := [tuple(row) for row in db.execute(query)]:
                copy.exec_driver_sql(
                    f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.c))})", rows
                )
        yield copy
