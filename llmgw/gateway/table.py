"""The routes and keys in force."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from llmgw.gateway.apis import MESSAGES, RESPONSES, Api
from llmgw.gateway.backends import Backend, for_endpoint, for_replica
from llmgw.gateway.dialects import UNKNOWN, Dialect
from llmgw.gateway.limits import Limits
from llmgw.gateway.shared import hash_of
from llmgw.proto.routes import EndpointBackend, KeyEntry, ReplicaBackend, Route, RouteTable, TablePiece

log = logging.getLogger(__name__)

OUT_OF_DATE_AFTER = 10.0
_TRANSLATABLE = {"responses": RESPONSES, "messages": MESSAGES}

T = TypeVar("T")
Entry = ReplicaBackend | EndpointBackend


@dataclass(frozen=True, slots=True)
class Model:
    """What a name in a request's `model` stands for: a route, and its backends."""

    name: str
    route: Route
    backends: list[Backend]
    translates: frozenset[Api] = frozenset()
    """The APIs that are served as chats, since its backends lack them."""
    adapter: str | None = None
    """Set where the name is that of a LoRA adapter. It shares the queue and the replicas of the model `name`."""


def _translated(route: Route) -> frozenset[Api]:
    """No engine's own routes are right for real clients.

    llama.cpp's ignore structured output and adapters, and the official client cannot read its Responses. vLLM's
    refuse Codex's tools and late system messages, and call a cut response completed. SGLang's ignore adapters.
    """
    spoken = (route.apis or _TRANSLATABLE) if route.endpoints else ()
    return frozenset(api for name, api in _TRANSLATABLE.items() if name not in spoken)


class Key:
    """A `KeyEntry` whose fields are quick to read, as a request does a dozen times."""

    __slots__ = (
        "budgets",
        "concurrent",
        "expires_at",
        "group",
        "hash",
        "models",
        "name",
        "rpm",
        "sha256",
        "suspended",
        "tpm",
    )

    def __init__(self, entry: KeyEntry) -> None:
        self.name, self.sha256, self.models = entry.name, entry.sha256, entry.models
        self.rpm, self.tpm, self.concurrent = entry.rpm, entry.tpm, entry.concurrent
        self.expires_at, self.budgets = entry.expires_at, tuple(entry.budgets)
        self.suspended, self.group = entry.suspended, entry.group or ""
        self.hash = hash_of(entry.sha256)


@dataclass
class Update:
    """Gathers the pieces of a whole table or of a change, so that they take effect together."""

    head: RouteTable | None = None
    """The first piece of a whole table."""
    routes: dict[str, Route] = field(default_factory=dict)
    keys: dict[str, Key] = field(default_factory=dict)
    removed_routes: list[str] = field(default_factory=list)
    removed_keys: list[str] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    """The pieces as they came, for the disk."""

    def add(self, piece: TablePiece, line: bytes) -> None:
        if piece.first:
            self.head = piece
        self.routes.update((route.model, route) for route in piece.routes)
        self.keys.update((key.sha256, Key(key)) for key in piece.keys)
        self.removed_routes += piece.removed_routes
        self.removed_keys += piece.removed_keys
        self.lines.append(line)

    @property
    def empty(self) -> bool:
        return not (self.head or self.routes or self.keys or self.removed_routes or self.removed_keys)


class Table:
    """Holds the models, backends and keys that requests are looked up in."""

    def __init__(self, runner_context: Callable[[], ssl.SSLContext], limits: Limits) -> None:
        self.loaded = False
        self.revoked = False
        """The gateway's own certificate is."""
        self.keys_withheld = False
        self.revision = 0
        """Of the last change that a server has sent."""
        self.current_at: float | None = time.monotonic()
        """When a server last said that it is current. None while one is connected that never says so."""
        self.feed_trouble = "it has not yet reached a server"
        self._routes: dict[str, Route] = {}
        self.models: dict[str, Model] = {}
        """By name, by alias and by adapter."""
        self.dialects: dict[str, Dialect] = {}
        """By engine."""
        self.keys: dict[str, Key] = {}
        """By digest."""
        self.on_change: list[Callable[[], None]] = []
        self._runner_context = runner_context
        self._limits = limits
        self._backends: dict[Entry, Backend] = {}
        self._changed = asyncio.Event()
        self.misses = self._confirmed = 0
        """Counts the lookups that have found nothing. Each waits for `confirm`."""
        self.missed = asyncio.Event()

    def replace(self, table: RouteTable) -> None:
        routes = {route.model: route for route in table.routes}
        self.apply(Update(table, routes, {key.sha256: Key(key) for key in table.keys}))

    def apply(self, update: Update) -> None:
        if head := update.head:
            self.keys, self._routes = update.keys, update.routes
            self.dialects = {engine: Dialect(declared) for engine, declared in head.dialects.items()}
            self.loaded, self.revoked, self.keys_withheld = True, False, head.keys_withheld
            self._build_models()
        else:
            self.keys.update(update.keys)
            for digest in update.removed_keys:
                self.keys.pop(digest, None)
            if update.routes or update.removed_routes:
                self._routes = dict(sorted((self._routes | update.routes).items()))
                for name in update.removed_routes:
                    self._routes.pop(name, None)
                self._build_models()
        self._wake_lookups()
        for listener in self.on_change:
            listener()

    def revoke(self) -> None:
        """For a gateway whose certificate is revoked."""
        self.replace(RouteTable())
        self.loaded, self.revoked = False, True

    @property
    def out_of_date_for(self) -> float:
        """Seconds, or 0 while it is current."""
        age = 0.0 if self.current_at is None else time.monotonic() - self.current_at
        return age if age > OUT_OF_DATE_AFTER else 0.0

    def _build_models(self) -> None:
        backends: dict[Entry, Backend] = {}
        models = {}
        for route in self._routes.values():
            entries: list[Entry] = [*route.replicas, *route.endpoints]
            for entry in entries:
                if backend := backends.get(entry) or self._backends.get(entry) or self._open(entry):
                    backends[entry] = backend
            own = [backends[each] for each in entries if each in backends]
            models[route.model] = Model(route.model, route, own, _translated(route))
        for model in list(models.values()):
            for alias in model.route.aliases:
                models.setdefault(alias, model)
            for adapter in model.route.adapters:
                models.setdefault(adapter, replace(model, adapter=adapter))
        for entry in self._backends.keys() - backends.keys():
            self._backends[entry].pool.close()
        self._backends, self.models = backends, models

    @property
    def backends(self) -> Collection[Backend]:
        return self._backends.values()

    def dialect(self, engine: str) -> Dialect:
        return self.dialects.get(engine, UNKNOWN)

    def allows(self, key: Key, model: Model) -> bool:
        """Whoever may use a model may use its adapters. The reverse does not hold."""
        if key.models is None or model.name in key.models or model.adapter in key.models:
            return True
        base = self.models.get(model.name)
        return any(alias in key.models and self.models.get(alias) is base for alias in model.route.aliases)

    def _open(self, entry: Entry) -> Backend | None:
        try:
            if isinstance(entry, ReplicaBackend):
                return for_replica(entry, self._runner_context, self._limits.connect)
            return for_endpoint(entry, self._limits.connect)
        except ValueError as error:
            # One bad entry must not keep the rest of a table, and its revoked keys, from taking effect.
            log.warning("leaving out backend %r: %s", entry.id, error)
            return None

    async def find_fresh(self, look: Callable[[], T | None]) -> T | None:
        """What `look` finds in a table that is no older than this call: a new key may still be on its way."""
        if found := look():
            return found
        self.misses = miss = self.misses + 1
        self.missed.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._limits.newer_table):
                while not look() and self._confirmed < miss:
                    await self._changed.wait()
        return look()

    def confirm(self, misses: int) -> None:
        """No newer table is to be had for the first `misses` lookups."""
        if misses > self._confirmed:
            self._confirmed = misses
            self._wake_lookups()

    @property
    def has_unconfirmed_misses(self) -> bool:
        return self._confirmed < self.misses

    def _wake_lookups(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
