"""Random secrets: API keys, the admin token, sign-in links."""

import hashlib
import secrets
from pathlib import Path

from llmgw.util.errors import Refused
from llmgw.util.files import write_atomic


def new_token(prefix: str = "") -> str:
    return prefix + secrets.token_urlsafe(32)


def digest(token: str | bytes) -> str:
    """What is stored in a token's place. Tokens hold 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(token.encode() if isinstance(token, str) else token).hexdigest()


def kept_secret(path: Path) -> str:
    """The secret in `path`, which is made on first use."""
    if not path.exists():
        write_atomic(path, new_token() + "\n")
    path.chmod(0o600)
    secret = path.read_text(encoding="utf-8-sig").strip()
    if len(secret) < 16:
        raise Refused(f"{path} holds fewer than 16 characters; delete it, and a new secret is made")
    return secret
