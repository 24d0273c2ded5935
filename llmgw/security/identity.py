"""Who a certificate says its holder is: the role is the subject's OU, and the name its CN."""

import hashlib
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

SERVER_NAME = "server.llmgw.internal"
"""Every server's certificate carries this name, so a server may be dialled at any address."""


class Role(StrEnum):
    """The kind of holder that a certificate is for, which decides what it may call."""

    SERVER = "server"
    GATEWAY = "gateway"
    NODE = "node"
    RENEWAL = "renewal"


class Identity(NamedTuple):
    """The role and the name of a certificate's holder."""

    role: Role
    name: str

    @classmethod
    def parse(cls, role: str, name: str) -> "Identity":
        return cls(Role(role), name)


def node_tls_name(node: str) -> str:
    """The name to expect from a node's runners. Hashed, since node ids need not be valid DNS labels."""
    return f"n{hashlib.sha256(node.encode()).hexdigest()[:40]}.node.llmgw.internal"


def peer_identity(peercert: Mapping[str, Any]) -> Identity:
    """Reads `ssl.SSLObject.getpeercert()`."""
    subject = {key: value for part in peercert["subject"] for key, value in part}
    return Identity.parse(subject["organizationalUnitName"], subject["commonName"])
