"""The admin token, which each server keeps in a file.

Its successor is derived from the servers' shared secret and a salt in the store. So every server arrives at
the same new token, even one that was down, and the store never holds it.
"""

import hmac

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.proto.accounts import TOKEN_HOLDER
from llmgw.security.tokens import kept_secret
from llmgw.store import events, replaced_tokens, sign_ins
from llmgw.store.operations import SYSTEM
from llmgw.util.files import write_atomic
from llmgw.util.text import decode


def current(db: Connection, config: ServerConfig) -> str:
    token = kept_secret(config.admin_token_file)
    while salt := replaced_tokens.salt_of_next(db, token):
        token = hmac.new(kept_secret(config.cluster_secret).encode(), salt.encode(), "sha256").hexdigest()
    return token


def update_file(db: Connection, config: ServerConfig) -> None:
    """Call it in a read, so that the file never has a token whose transaction may still fail."""
    file = config.admin_token_file
    if file.exists() and replaced_tokens.salt_of_next(db, decode(file.read_bytes()).strip()):
        write_atomic(file, current(db, config) + "\n")


def replace(db: Connection, config: ServerConfig) -> None:
    replaced_tokens.add(db, current(db, config))
    sign_ins.end_all(db, TOKEN_HOLDER)
    events.record(db, SYSTEM, "replaced the admin token")
