"""`llmgw server backup`, `restore` and `confirm-restore`."""

import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from llmgw.cli.asking import confirm
from llmgw.cli.client import Admin, connect
from llmgw.cli.config import (
    AdminOption,
    ConfigOption,
    JsonOption,
    SetupConfigOption,
    TokenFileOption,
    config_flag,
    find_config,
    load_config,
    settings_at,
)
from llmgw.cli.output import ago, say, show_json, show_table
from llmgw.util.errors import LlmgwError, Refused
from llmgw.util.readable import format_moment, format_size

TAKEN_UP_WITHIN = 60.0


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. An earlier backup there is replaced.")],
    safety_copy: Annotated[
        Path | None, typer.Option(help="Take the store from this copy, which a migration left.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the store, the authority, the secrets and the settings to one file. The server may be running."""
    from llmgw.server import backup, units

    path = find_config(config)
    origin = backup.write(
        load_config(config), units.environment_file(path) if path else None, file, safety_copy
    )
    size = file.stat().st_size
    say(f"Wrote {file} ({format_size(size)}). Whoever has it is root on every node; keep it off this machine")
    if as_json:
        show_json({"file": str(file), "size": size} | origin.model_dump())


def restore(
    file: Annotated[Path, typer.Argument(help="What `server backup` wrote.")],
    config: SetupConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make this machine the cluster's server, from a backup. Keeps the settings it has, and starts nothing."""
    from llmgw.proto.restore import VALID_AGAIN
    from llmgw.server.listeners import fixed_listeners
    from llmgw.server.restore import restore

    path, own = settings_at(config)
    manifest, settings = restore(file, path, own)
    flag = config_flag(path)
    say(
        f"Restored the backup of {format_moment(manifest.taken_at)} ({ago(manifest.taken_at)}) "
        f"to {settings.state_dir}\nwarning: {VALID_AGAIN}\n"
        "Next: make sure that the old server is off, and that the address which nodes dial leads here. Then\n"
        f"  llmgw server init{flag}   (without systemd: `server run` and `gateway run`)\n"
        f"  llmgw server confirm-restore --dry-run{flag}   (shows what the nodes have that the backup does not)\n"
        f"  llmgw server confirm-restore{flag}   (lets the cluster stop or rewrite that, and go on)"
    )
    for key in (*fixed_listeners(settings), "advertise"):
        if key not in own.model_fields_set and (address := getattr(settings, key)):
            say(
                f"warning: `{key}: {address}` is the old machine's; if it is not this one's, change it in {path}"
            )
    if temporal := settings.temporal:
        say(
            f"warning: once confirmed, it ends every llmgw workflow in the namespace {temporal.namespace} at "
            f"{temporal.address}. If this is a rehearsal, first write `temporal: null` in {path}"
        )
    if as_json:
        places = {"config": str(path), "state_dir": str(settings.state_dir)}
        show_json(places | {"taken_at": manifest.taken_at, "release": manifest.release})


def _show(seen: dict[str, Any]) -> None:
    alike = defaultdict(list)
    for each in seen["differences"]:
        alike[each["what"], each["then"]].append(each["node"])
    if unheard := seen["unheard"]:
        alike["not heard from, so it may differ in any way", "it is compared once it reports"] = unheard
    rows = [[",".join(nodes), *words] for words, nodes in alike.items()]
    show_table(["NODES", "DIFFERENCE", "ONCE CONFIRMED"], rows, empty="No node differs from the backup")


def confirm_restore(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the differences.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Confirm without asking. Needed in a script.")] = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Show how the nodes differ from the restored backup, and let the cluster act on it.

    It asks first. With no terminal to ask on, it confirms only with --yes.
    """
    from llmgw.proto.actions.cluster import CONFIRM_RESTORE
    from llmgw.proto.restore import VALID_AGAIN

    server = connect(config, admin, token_file)
    seen = server.get("/restore")
    if as_json:
        show_json(seen)
    if not seen["waiting"]:
        say("No restore is waiting")
        return
    if not as_json:
        _show(seen)
    say(f"The backup is of {format_moment(seen['taken_at'])}\nwarning: {VALID_AGAIN}")
    if seen.get("keys_withheld"):
        say("Until then, a gateway with no table of its own refuses the backup's API keys")
    if dry_run:
        return
    if not yes:
        confirm("Confirm the restore?", "the engines keep serving, and the restore keeps waiting")
    server.perform(CONFIRM_RESTORE, CONFIRM_RESTORE.parse({"digest": seen["digest"]}))
    deadline = time.monotonic() + TAKEN_UP_WITHIN
    while (now := server.get("/restore"))["waiting"] and (now["paused"] or now["digest"] == seen["digest"]):
        if time.monotonic() > deadline:
            raise Refused("confirmed, but it takes effect only once Temporal answers; see the server's log")
        time.sleep(0.25)
    say(f"Confirmed. Since then: {now['summary']}" if now["waiting"] else "Confirmed; operations run again")


def mention_restore(server: Admin) -> None:
    """Only an aside to another command, which it must not fail."""
    with suppress(LlmgwError):
        if (seen := server.get("/restore"))["waiting"]:
            say(f"warning: {seen['summary']}")
