"""Fills a request log as a gateway would."""

import itertools
import time

from llmgw.config.request_log import RequestLogSettings
from llmgw.control.usage.request_log import LogKeeper
from llmgw.proto.keys import KeyRequest
from llmgw.proto.log_batch import Entry, LogBatch
from llmgw.security.tokens import digest
from llmgw.store import keys

_numbers = itertools.count()


def add_key(state, name, account):
    """Gives its digest."""
    value = f"sk-logged-{next(_numbers)}"
    with state.store.writing() as db:
        keys.add(db, KeyRequest(name=name, account=account), value, "admin")
    return digest(value)


def entry(key, model="chat", at=None, **fields):
    id = b"%024x" % (int((time.time() if at is None else at) * 1e9) << 32 | 2**32 - 1 - next(_numbers))
    return Entry(key, model, id, b"/chat/completions", **fields)


def id_of(entry):
    return f"req_{entry.id.decode()}"


def keeper(state, **settings):
    return LogKeeper(state.store, RequestLogSettings(**settings))


async def log(state, *entries, gaps=()):
    await keeper(state).take(LogBatch(list(entries), list(gaps)))
