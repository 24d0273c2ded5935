"""Finding and reading files of settings, and the options that many commands share."""

import os
import shlex
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from llmgw.util.errors import BadInput

if TYPE_CHECKING:
    from pydantic import BaseModel

    from llmgw.config.server import ServerConfig

M = TypeVar("M", bound="BaseModel")

SYSTEM_CONFIG = Path("/etc/llmgw/server.yaml")
AGENT_CONFIG = Path("/etc/llmgw/agent.yaml")


# These read no variables themselves: Typer would rank a variable above a flag before the subcommand.
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        readable=False,
        help=f"server.yaml. Default: $LLMGW_CONFIG, {SYSTEM_CONFIG}, or the one that `up` last wrote.",
    ),
]
# For `settings_at`, which never takes the cluster of `up`.
SetupConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        readable=False,
        help=f"server.yaml, which is made if it is missing. Default: $LLMGW_CONFIG, or {SYSTEM_CONFIG}.",
    ),
]
AdminOption = Annotated[
    str | None,
    typer.Option(
        "--admin",
        metavar="ADDRESS",
        help="The admin API, as a URL or host:port. Default: $LLMGW_ADMIN, or server.yaml's admin_listen.",
    ),
]
TokenFileOption = Annotated[
    Path | None,
    typer.Option(
        "--token-file",
        metavar="FILE",
        readable=False,
        help="Holds the admin token. Default: $LLMGW_ADMIN_TOKEN, or admin.token in the state directory.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]
PlainOption = Annotated[bool, typer.Option("--plain", help="Show progress as lines, not bars.")]
NoWaitOption = Annotated[bool, typer.Option("--no-wait", help="Return at once; the operation goes on.")]


def pass_down(
    context: typer.Context,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    # As a group's callback, this lets the three options stand before the subcommand as well as after it.
    given = {"config": config, "admin": admin, "token_file": token_file}
    context.default_map = {
        context.invoked_subcommand or "": {k: v for k, v in given.items() if v is not None}
    }


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    """Reads just past the limit, by default that for YAML, so that weights given by mistake are not loaded."""
    from llmgw.config.yamltree import MAX_BYTES

    try:
        with path.open("rb") as file:
            return file.read((limit or MAX_BYTES) + 1)
    except FileNotFoundError:
        raise BadInput(f"{path} does not exist; check the path") from None
    except IsADirectoryError:
        raise BadInput(f"{path} is a directory; name the file") from None
    except PermissionError:
        raise BadInput(f"permission denied for {path}; use sudo, or a file that this user may read") from None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def read_file(path: Path, model: type[M]) -> M:
    from llmgw.config.yamlfile import parse

    return parse(read_bytes(path), model, name=str(path), folder=path.absolute().parent)


def expand_home(path: Path) -> Path:
    """For a `~` that the shell has left, as it does after `--flag=`."""
    try:
        return path.expanduser()
    except RuntimeError:
        raise BadInput(f"{path.parts[0]!r} names no home directory; write the whole path") from None


def read_source(path: Path, limit: int | None = None) -> tuple[bytes, str]:
    """A file's content, or that of stdin for `-`, and what errors call it."""
    from llmgw.config.yamltree import MAX_BYTES

    if str(path) == "-":
        return sys.stdin.buffer.read((limit or MAX_BYTES) + 1), "standard input"
    return read_bytes(path, limit), str(path)


def read_file_or_stdin(path: Path, model: type[M]) -> M:
    from llmgw.config.yamlfile import parse

    content, name = read_source(path)
    return parse(content, model, name=name, folder=path.absolute().parent)


def state_home() -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "llmgw"


def _pointer() -> Path:
    return state_home() / "last-up"


def remember_up(config: Path) -> None:
    """Lets later commands find this cluster with no flag. A home that cannot be written costs only that."""
    from llmgw.cli.output import say
    from llmgw.util.files import private_dir, write_atomic

    try:
        private_dir(_pointer().parent)
        write_atomic(_pointer(), os.fsencode(config.absolute()))
    except (OSError, RuntimeError) as error:
        say(f"cannot note where this cluster is ({error}); give `llmgw ctl` --config {config.absolute()}")


def find_config(given: Path | None) -> Path | None:
    if given is not None:
        return given
    if named := os.environ.get("LLMGW_CONFIG"):
        return Path(named)
    with suppress(OSError):
        if SYSTEM_CONFIG.exists():
            return SYSTEM_CONFIG
    # RuntimeError: a user with no home directory.
    with suppress(OSError, RuntimeError):
        if (last := Path(os.fsdecode(_pointer().read_bytes()))).is_file():
            return last
    return None


def load_config(given: Path | None) -> "ServerConfig":
    from llmgw.config.server import ServerConfig

    path = find_config(given)
    return read_file(path, ServerConfig) if path else ServerConfig()


def settings_at(config: Path | None) -> tuple[Path, "ServerConfig"]:
    """Where `server.yaml` is or will be, and what it says or will say."""
    from llmgw.config.server import ServerConfig

    path = (config or Path(os.environ.get("LLMGW_CONFIG") or SYSTEM_CONFIG)).absolute()
    if path.exists():
        return path, load_config(path)
    return path, ServerConfig() if path == SYSTEM_CONFIG else ServerConfig(state_dir=path.parent / "state")


def config_flag(path: Path) -> str:
    """What a suggested command must end with in order to find this `server.yaml`."""
    return "" if path == SYSTEM_CONFIG else f" --config {shlex.quote(str(path))}"


def warn_if_exposed(settings: "ServerConfig", path: Path | None) -> None:
    from llmgw.cli.output import say

    if settings.holds_secrets and path and path.stat().st_mode & stat.S_IROTH:
        say(f"warning: every user can read the password or key in {path}; run `chmod 600` on it")
