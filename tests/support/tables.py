"""Many keys, put in a store quickly."""

import time

from sqlalchemy import insert

from llmgw.control.access.keys import PREFIX
from llmgw.security.tokens import digest
from llmgw.store import routes
from llmgw.store.tables.traffic import api_keys

WIDE = [f"{number:03}".ljust(200, "m") for number in range(200)]
"""The most models that a key can name. 420 such keys make 16 MiB."""


def add_keys(db, count, models=None):
    """Gives their values, oldest first."""
    revision, now = routes.key_changed(db), time.time()
    values = [f"{PREFIX}{revision:04}{number:039}" for number in range(count)]
    shared = {"origin": "admin", "models": models, "revision": revision}
    rows = [
        shared
        | {
            "sha256": digest(key),
            "name": f"k{revision}-{n}",
            "prefix": key[:13],
            "created_at": now + n * 1e-6,
        }
        for n, key in enumerate(values)
    ]
    db.execute(insert(api_keys), rows)
    return values
