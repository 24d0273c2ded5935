"""What the gateway's service may see: its user, its folder, its settings and copies of its TLS files."""

import json
import os
import pwd
from pathlib import Path

from llmgw.config.gateway import GatewayTls
from llmgw.config.server import ServerConfig
from llmgw.gateway.certificate import Certificate, gateway_files
from llmgw.host.programs import system_user
from llmgw.util.errors import Refused
from llmgw.util.files import explain, locked, write_atomic

USER = "llmgw-gateway"

# The gateway's stand-in for the state directory, which it cannot enter. Its own folder is mounted here.
VIEW = ServerConfig(state_dir=Path("/run/llmgw-gateway"))
SETTINGS_FILE = VIEW.state_dir / "server.yaml"
_COPIES = GatewayTls(certificate=VIEW.state_dir / "tls.crt", key=VIEW.state_dir / "tls.key")
# The server follows this file and not its own settings, which may be older than the gateway's.
_SOURCES = VIEW.state_dir / "tls-sources.json"
_LOCK = VIEW.state_dir / "tls.lock"


def settings(config: ServerConfig) -> dict[str, object]:
    gateway = config.gateway.model_dump(mode="json", exclude_defaults=True, exclude={"hosts"})
    gateway["tls"] = _COPIES.model_dump(mode="json") if config.gateway_is_https else "off"
    addresses = {"listen": config.listen, "agent_listen": config.agent_listen}
    return {"state_dir": str(VIEW.state_dir), **addresses, "gateway": gateway}


def prepare(config: ServerConfig) -> None:
    """Root's part of each start. The gateway gets the settings that it needs, and not `server.yaml`."""
    hand_over(config.gateway_dir)
    VIEW.state_dir.mkdir(exist_ok=True)
    VIEW.state_dir.chmod(0o755)
    with locked(_LOCK):
        if files := gateway_files(config):
            _copy(files)
            sources = {"state_dir": str(config.state_dir), "files": files.model_dump(mode="json")}
            write_atomic(_SOURCES, json.dumps(sources))
        else:
            for file in (_SOURCES, _COPIES.certificate, _COPIES.key):
                file.unlink(missing_ok=True)
    write_atomic(SETTINGS_FILE, json.dumps(settings(config)), 0o644)


def refresh_tls(config: ServerConfig) -> None:
    """Copies the files again if they have been renewed."""
    if not os.access(_SOURCES, os.R_OK):
        return
    with locked(_LOCK):
        sources = json.loads(_SOURCES.read_bytes())
        if sources["state_dir"] == str(config.state_dir):
            _copy(GatewayTls.model_validate(sources["files"]))


def _copy(files: GatewayTls) -> None:
    """Copies, because a key is root's alone, and the operator's files should stay as they are."""
    try:
        wanted = {_COPIES.key: files.key.read_bytes(), _COPIES.certificate: files.certificate.read_bytes()}
    except OSError as error:
        raise Refused(f"gateway.tls: {explain(error)}") from None
    if all(copy.exists() and copy.read_bytes() == content for copy, content in wanted.items()):
        return
    # Half a renewal must not replace a pair that works.
    Certificate(files)
    owner = user()
    for copy, content in wanted.items():
        write_atomic(copy, content, 0o400)
        os.chown(copy, owner.pw_uid, owner.pw_gid)


def user() -> pwd.struct_passwd:
    return system_user(USER, "make it, and try again")


def hand_over(folder: Path) -> None:
    owner, wanted = folder.stat().st_uid, user()
    if owner == wanted.pw_uid:
        return
    if owner != 0:
        raise Refused(
            f"{folder} belongs to user {owner}, not {USER}; delete it, and `llmgw server init` makes it again"
        )
    # From the inside out: once the user has a folder, it can put a link to any of root's files there.
    for parent, folders, files in os.walk(folder, topdown=False):
        for name in (*folders, *files):
            os.lchown(Path(parent, name), wanted.pw_uid, wanted.pw_gid)
    os.chown(folder, wanted.pw_uid, wanted.pw_gid)
