"""The first state of an inference request: all that can refuse it before it holds anything."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import partial

from llmgw.gateway import auth, catalog, checks
from llmgw.gateway.admission import Admission
from llmgw.gateway.apis import Api
from llmgw.gateway.body import SLICE, Body, parse_body
from llmgw.gateway.budgets import Hold
from llmgw.gateway.job import BaseJob
from llmgw.gateway.ledger import Balance
from llmgw.gateway.limits import Limits
from llmgw.gateway.probes import Prober
from llmgw.gateway.table import Key, Model, Table
from llmgw.gateway.uploads import Uploads
from llmgw.proto.traffic import NO_MODEL
from llmgw.relay.errors import ApiError


@dataclass(frozen=True, slots=True)
class Context:
    """What all the requests of one worker share."""

    table: Table
    admission: Admission
    prober: Prober
    uploads: Uploads
    limits: Limits


@dataclass(slots=True, eq=False, repr=False)
class Receiving(BaseJob, ABC):
    """Checks a request's key, reads its body, finds its model, and waits for room in its key's budgets."""

    _context: Context
    _api: Api
    _model: str = NO_MODEL
    _waits_since: float = 0.0
    """For room in a budget, if it has had to."""
    _key: Key = field(init=False)

    @abstractmethod
    def _admit(self, key: Key, model: Model, body: Body, hold: Hold | None) -> None:
        """Takes the request on from here. It must take the `hold` at once, or raise `ApiError`."""

    def start(self) -> None:
        table = self._context.table
        if key := auth.find_key(table, self._exchange):
            self._accept_body(key if key.expires_at is None else auth.require_valid(key))
        else:
            self.after(auth.await_key(table, self._exchange), self._accept_body)

    def _accept_body(self, key: Key) -> None:
        exchange = self._exchange
        encoding = exchange.headers.get(b"content-encoding")
        if encoding and encoding.lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "send the request body uncompressed")
        self._key = key
        if exchange.caller.share.owner != key.sha256:
            exchange.caller.charge_to(self._context.uploads.share_of(key))
        exchange.accept()

    def on_request(self, body: bytes) -> None:
        if len(body) <= SLICE:
            self._turn.then(self, self._find_model, parse_body(body))
        else:
            self.after(self._context.uploads.parse_large(self._key, body), self._find_model)

    def _find_model(self, body: Body) -> None:
        table = self._context.table
        if model := table.models.get(body.model):
            self._check(body, model)
        else:
            finding = catalog.find_model(table, self._key, body.model)
            self.after(finding, partial(self._check, body))

    def _check(self, body: Body, model: Model) -> None:
        """After a wait for a budget, the request is looked at afresh."""
        table, budgets = self._context.table, self._context.admission.budgets
        self._model = model.name
        # Again: a slow body must not carry a request past its key's revocation.
        key = auth.require_valid(table.keys.get(self._key.sha256))
        if key.models is not None and not table.allows(key, model):
            raise catalog.not_allowed(body.model)
        checks.check_request(model, self._api, body)
        found = budgets.check(key, self._waits_since > 0) if key.budgets else None
        if isinstance(found, Balance):
            self._waits_since = self._waits_since or time.monotonic()
            self.after(budgets.wait(key, found, self._waits_since), lambda _: self._find_model(body))
        else:
            self._admit(key, model, body, found)
