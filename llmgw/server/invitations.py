"""Adding a server. The file is sealed with a key that the store keeps for an hour, and for one join."""

import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken
from pydantic import ValidationError
from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.config.services import split_password
from llmgw.host import machine
from llmgw.proto.address import Address
from llmgw.proto.base import Message
from llmgw.security import tokens
from llmgw.server import state
from llmgw.server.backup import NAMED_FILES, FileName, authority_files, settings_of
from llmgw.server.listeners import fixed_listeners
from llmgw.store import events, schema, servers, sign_ins
from llmgw.store.database import Store
from llmgw.store.operations import SYSTEM
from llmgw.util.errors import BadInput, Refused, Unavailable
from llmgw.util.files import private_dir, write_atomic

LIFE = 3600.0
_NOT_WHOLE = "{} is not a whole invitation; `llmgw server invite FILE` writes one"


class Contents(Message):
    """All that makes a machine one of the cluster's servers."""

    settings: dict[str, Any]
    admin_token: str
    authority: dict[FileName, str]
    temporal_tls: dict[FileName, str]
    widened: list[str]
    """The listeners that had one of the inviting machine's addresses, and so get every address here."""


class Invitation(Message):
    """The file that lets one more server join, with the cluster's secrets sealed inside."""

    store: str
    """Without its password. That is root on every node, and would not expire with the rest."""
    needs_password: bool
    authority: str
    """Its fingerprint."""
    ticket: str
    expires_at: float
    sealed: str


def invite(config: ServerConfig) -> Invitation:
    if config.store is None or config.temporal is None:
        raise Refused(
            "several servers need both `store` and `temporal` in server.yaml; docs/guides/production.md has the steps"
        )
    key, expires_at = Fernet.generate_key(), time.time() + LIFE
    with closing(state.open_existing(config).store) as store:
        contents = _contents(config)
        with store.writing() as db:
            ticket = sign_ins.add(db, "invitation", "", expires_at, key.decode())
            events.record(db, SYSTEM, "wrote an invitation for another server")
    url, password = split_password(config.store)
    return Invitation(
        store=url,
        needs_password=password is not None,
        authority=state.fingerprint_of(contents.authority["ca.pem"].encode()),
        ticket=ticket,
        expires_at=expires_at,
        sealed=Fernet(key).encrypt(contents.model_dump_json().encode()).decode(),
    )


def _contents(config: ServerConfig) -> Contents:
    settings = settings_of(config)
    settings.pop("advertise", None)
    widened = fixed_listeners(config)
    for key in widened:
        address = Address.parse(getattr(config, key))
        settings[key] = str(address._replace(host="::" if ":" in address.host else "0.0.0.0"))
    if not Address.parse(config.admin_listen).is_loopback:
        # Opening the admin API to the network is a choice for each machine.
        for key in ("admin_listen", "admin_remote", "admin_tls"):
            settings.pop(key, None)
    tls = config.temporal and config.temporal.secured_by
    return Contents(
        settings=settings,
        widened=[key for key in widened if key in settings],
        admin_token=config.admin_token_file.read_text(),
        authority=authority_files(config),
        temporal_tls={
            name: path.read_text() for name in NAMED_FILES["temporal"] if (path := getattr(tls, name, None))
        },
    )


def read(content: bytes, name: Path) -> Invitation:
    try:
        return Invitation.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError:
        raise BadInput(_NOT_WHOLE.format(name)) from None


def has_joined(invitation: Invitation, own: ServerConfig) -> bool:
    """Refuses a machine that holds another cluster."""
    file = state.authority_file(own)
    if state.sqlite_file(own).exists() or (
        file.exists() and state.fingerprint_of(file.read_bytes()) != invitation.authority
    ):
        raise Refused(
            f"{own.state_dir} holds another cluster's state; move it away, or use another `state_dir`"
        )
    return state.postgres_mark(own).exists() and file.exists() and bool(own.store and own.temporal)


def join_again(invitation: Invitation, own: ServerConfig, path: Path) -> None:
    """For a machine that has the secrets. Its store must be the inviting server's, which a restore may have changed."""
    assert own.store
    same = split_password(own.store)[0] == invitation.store
    try:
        with closing(Store(own.store, migrate=False)) as store, store.writing() as db:
            if schema.format_of(db) == schema.HEAD and _find(db, invitation, own):
                same = True
                _spend(db, invitation)
    except Unavailable:
        if same:
            raise
    if not same:
        raise Refused(
            f"this machine has joined, but the invitation is for the store {invitation.store}, and `store` in "
            f"{path} is not known to be that one. If the cluster was restored into it, change that line and run "
            "this again; if it is the same database, `llmgw server init` starts the server"
        )


@contextmanager
def opened(invitation: Invitation, url: str, own: ServerConfig, name: Path) -> Iterator[Contents]:
    """It is spent only if the block ends well. Until then it is this machine's, which can run the join again."""
    with closing(Store(url, migrate=False)) as store:
        try:
            with store.writing() as db:
                key = _key(db, invitation, own, store.place)
                try:
                    contents = Contents.model_validate_json(Fernet(key).decrypt(invitation.sealed))
                except (InvalidToken, ValueError):
                    raise BadInput(_NOT_WHOLE.format(name)) from None
                sign_ins.claim(db, tokens.digest(invitation.ticket), _claimant(own))
        except Unavailable as error:
            raise Refused(
                f"{error}. If this machine reaches it otherwise, say so with `store` in server.yaml"
            ) from None
        yield contents
        with store.writing() as db:
            _spend(db, invitation)


def _claimant(own: ServerConfig) -> str:
    return f"{socket.gethostname()}:{machine.machine_id()}:{own.state_dir}"


def _find(db: Connection, invitation: Invitation, own: ServerConfig) -> sign_ins.SignIn | None:
    found = sign_ins.find(db, "invitation", invitation.ticket)
    return found if found and found.login in ("", _claimant(own)) else None


def _spend(db: Connection, invitation: Invitation) -> None:
    sign_ins.remove(db, tokens.digest(invitation.ticket))
    events.record(db, SYSTEM, "an invitation for another server was used")


def _key(db: Connection, invitation: Invitation, own: ServerConfig, place: str) -> str:
    if (used := schema.format_of(db)) not in (None, schema.HEAD):
        raise Refused(
            f"this llmgw is newer than the cluster's, whose store has format {used}. Joining would migrate the "
            "store, which stops the other servers; install their release here, or upgrade them first"
        )
    if used is None or servers.authority_of(db) != invitation.authority:
        raise Refused(f"{place} is not the store of the cluster that wrote the invitation")
    if (found := _find(db, invitation, own)) and found.token:
        return found.token
    why = "has expired" if invitation.expires_at <= time.time() else "was used already"
    raise Refused(
        f"the invitation {why}; write another with `llmgw server invite FILE` on one of the servers"
    )


def _tls_file(state_dir: Path, name: str) -> Path:
    return state_dir / "temporal-tls" / f"{name}.pem"


def settings_to_add(contents: Contents, own: ServerConfig) -> dict[str, Any]:
    """The keys that this machine's `server.yaml` lacks. What it says already stays."""
    settings = {key: value for key, value in contents.settings.items() if key not in own.model_fields_set}
    if "temporal" in settings and contents.temporal_tls:
        files = {name: str(_tls_file(own.state_dir, name)) for name in contents.temporal_tls}
        settings["temporal"] = settings["temporal"] | {"tls": settings["temporal"]["tls"] | files}
    return settings


def write_secrets(contents: Contents, config: ServerConfig) -> None:
    if config.store is None or config.temporal is None:
        raise BadInput(
            "server.yaml leaves `store` or `temporal` empty; delete that line, and it is filled in"
        )
    private_dir(config.state_dir)
    for name, content in contents.temporal_tls.items():
        private_dir((path := _tls_file(config.state_dir, name)).parent)
        write_atomic(path, content)
    write_atomic(config.admin_token_file, contents.admin_token)
    folder = private_dir(state.authority_file(config).parent)
    # The authority comes last. With it alone, a server would start, and make up secrets that the others lack.
    for name in sorted(contents.authority, key=lambda name: name == "ca.pem"):
        write_atomic(folder / name, contents.authority[name])
