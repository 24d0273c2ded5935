"""The `server.yaml` of a cluster that `up` runs."""

from pathlib import Path

from llmgw.cli.config import read_bytes
from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.config.yamltree import read_tree
from llmgw.proto.address import Address
from llmgw.util.errors import BadInput

LISTENERS = {"listen": "127.0.0.1:8080", "admin_listen": "127.0.0.1:9090", "agent_listen": "127.0.0.1:7443"}


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def settle(file: Path, flags: dict[str, str]) -> tuple[ServerConfig, bytes]:
    """The settings, and what the file must hold so that other commands read the same ones.

    The operator's file is kept. It gains the keys whose usual defaults would not suit `up`, and the flags.
    """
    for key, value in flags.items():
        try:
            Address.parse(value)
        except ValueError as error:
            raise BadInput(f"{flag_of(key)}: {error}") from None
    content = read_bytes(file) if file.exists() else b""
    tree = read_tree(content, str(file))
    written = tree.data() if isinstance(tree.value, dict) else {}
    if not written:
        yamlfile.parse(content, ServerConfig, name=str(file))
    # Relative, so that a folder that is moved or copied keeps its own state, and not the original's.
    defaults = {"state_dir": ".", **LISTENERS}
    wanted = written | {key: value for key, value in defaults.items() if not written.get(key)} | flags
    # Where no `listen` was written, no client counts on plain HTTP yet.
    if "listen" in flags and not Address.parse(flags["listen"]).is_loopback and "listen" not in written:
        wanted.setdefault("gateway", {"tls": "cluster"})
    if wanted != written:
        added = {key: value for key, value in wanted.items() if key not in written}
        longer = yamlfile.with_keys(content, added)
        # Adding lines keeps the operator's comments. Where that cannot give the wanted file, it is written anew.
        content = longer if _reads_as(longer, wanted) else yamlfile.dump(wanted).encode()
    config = yamlfile.parse(content, ServerConfig, name=str(file), folder=file.parent)
    config.check_gateway_tls()
    config.check_admin_tls()
    return config, content


def _reads_as(content: bytes, wanted: object) -> bool:
    try:
        return bool(read_tree(content, "").data() == wanted)
    except BadInput:
        return False
