"""Tells nodes whom to fetch files from, and whom they may send files to."""

import asyncio
import time
from collections import defaultdict
from math import inf
from typing import NamedTuple
from urllib.parse import unquote

import grpc
from sqlalchemy import Connection

from llmgw.proto.address import Address
from llmgw.proto.names import LOCATION_PREFIX
from llmgw.proto.peers import ASK_EVERY, Admission, Offer, Progress, Source, first_file
from llmgw.security.identity import Role
from llmgw.server.agent_api.chains import GONE_AFTER, Chains, Site
from llmgw.server.agent_api.guard import Context, Guard, abort_on_error, parsed
from llmgw.store import certificates, labels, nodes, offers, operations
from llmgw.store.database import Store

REREAD_AFTER = ASK_EVERY


class _Directory(NamedTuple):
    """Where each node is, and which of those that report serve each set."""

    sites: dict[str, Site]
    holders: dict[str, dict[str, Site]]


def _read_directory(db: Connection) -> _Directory:
    sites = {
        node: Site(own.get(LOCATION_PREFIX + "rack"), own.get(LOCATION_PREFIX + "row"))
        for node, own in labels.in_force(db).items()
    }
    holders, silent = defaultdict[str, dict[str, Site]](dict), nodes.silent(db)
    for node, (address, sets) in offers.every(db).items():
        if address and node in sites and node not in silent:
            site = Site(sites[node].rack, sites[node].row, *Address.parse(address))
            for files in sets:
                holders[files][node] = site
    return _Directory(sites, dict(holders))


def _host_of(context: Context) -> str:
    """The address that the call came from. By naming one itself, a node could send others anywhere."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]").partition("%")[0]


def _may_have(db: Connection, asked: Admission) -> bool:
    owner = certificates.owner(db, asked.fingerprint)
    return bool(owner and owner.role == Role.NODE and operations.granted(db, owner.name, *asked.digests))


def _save(db: Connection, node: str, host: str, offer: Offer) -> None:
    offers.save(db, node, offers.Offered(str(Address(host, offer.port)) if offer.port else None, offer.sets))
    offers.add_received(db, offer.received)


class Peers:
    """Answers the calls by which nodes find and admit each other.

    Transfers under way are known only to this process. After a restart, the nodes' next calls tell it of them again.
    Each of several servers arranges the nodes that call it.
    """

    def __init__(self, store: Store, guard: Guard) -> None:
        self._store, self._guard = store, guard
        self._chains: dict[str, Chains] = {}
        self._directory = _Directory({}, {})
        self._read_at, self._reading = -inf, asyncio.Lock()

    async def source(self, body: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        progress = await parsed(body, Progress, context)
        files = progress.files
        async with abort_on_error(context):
            known = files in self._chains and self._chains[files].has(node)
            if not known and not await self._store.read(operations.granted, node, first_file(files)):
                await context.abort(
                    grpc.StatusCode.PERMISSION_DENIED, f"those files are not meant for {node}"
                )
            await self._refresh()
        sites, holders = self._directory
        site = sites.get(node, Site())._replace(host=_host_of(context), port=progress.port)
        chains = self._chains.setdefault(files, Chains())
        peer = chains.answer(node, site, progress, holders.get(files, {}), time.monotonic())
        return Source(peer=peer).model_dump_json().encode()

    async def _refresh(self) -> None:
        async with self._reading:
            if time.monotonic() - self._read_at >= REREAD_AFTER:
                self._directory = await self._store.read(_read_directory)
                self._read_at = now = time.monotonic()
                self._chains = {
                    files: each for files, each in self._chains.items() if now - each.asked_at < GONE_AFTER
                }

    async def admit(self, body: bytes, context: Context) -> bytes:
        await self._guard.admit(context, Role.NODE)
        asked = await parsed(body, Admission, context)
        async with abort_on_error(context):
            if not await self._store.read(_may_have, asked):
                await context.abort(
                    grpc.StatusCode.PERMISSION_DENIED, "those files are not meant for the caller"
                )
        return b""

    async def offer(self, body: bytes, context: Context) -> bytes:
        node = (await self._guard.admit(context, Role.NODE)).identity.name
        offer = await parsed(body, Offer, context)
        async with abort_on_error(context):
            await self._store.write(_save, node, _host_of(context), offer)
        return b""
