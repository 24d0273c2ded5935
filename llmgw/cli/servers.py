"""The commands of `llmgw server` that take a cluster beyond one machine. Each works on the state, not the API."""

import os
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from llmgw.cli.config import ConfigOption, JsonOption, find_config, load_config, warn_if_exposed
from llmgw.cli.output import say, show_json, show_table
from llmgw.util.errors import BadInput, Refused


def move_store(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Move the store from SQLite to the empty PostgreSQL database that `store` names. Stop the server first."""
    from llmgw.server import growth

    warn_if_exposed(settings := load_config(config), find_config(config))
    counts, kept = growth.move_store(settings)
    say(
        f"Moved and compared {sum(counts.values()):,} rows. The old store is kept as {kept}\nNext: start the server"
    )
    if as_json:
        show_json({"rows": counts, "kept": str(kept)})


def invite(
    file: Annotated[Path, typer.Argument(help="The file to write. It must not exist.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the sealed secrets and settings that let one machine run `server join` within an hour."""
    from llmgw.server import invitations
    from llmgw.util.files import write_atomic

    if os.path.lexists(file):
        raise BadInput(f"{file} exists; name a new file")
    if not file.parent.is_dir():
        raise BadInput(f"there is no folder {file.parent}")
    invitation = invitations.invite(load_config(config))
    write_atomic(file, invitation.model_dump_json(indent=1))
    asks = ". It asks for the store's password" if invitation.needs_password else ""
    say(
        f"Wrote {file}. It works once, within an hour.\n"
        f"Next: copy it to the new server, and run `sudo llmgw server join FILE` there{asks}"
    )
    if as_json:
        show_json({"file": str(file), "expires_at": invitation.expires_at})


def list_servers(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List the servers that have run on this store in the last week."""
    from llmgw.store import schema, servers
    from llmgw.store.database import Store

    if (url := load_config(config).store) is None:
        raise Refused(
            "the store is on SQLite, which takes one server; docs/guides/production.md says how to add more"
        )
    with closing(Store(url, migrate=False)) as store, store.reading() as db:
        found = servers.every(db) if schema.format_of(db) else []
    if as_json:
        show_json([each.model_dump() | {"state": "up" if each.up else "down"} for each in found])
    else:
        rows = [[each.name, each.address, "up" if each.up else "down", each.release] for each in found]
        show_table(["NAME", "ADDRESS", "STATE", "RELEASE"], rows, empty="No server has run on this store")
    if len({each.settings for each in found if each.up}) > 1:
        say(f"warning: {servers.SETTINGS_DIFFER}")


def issue_gateway(
    name: Annotated[str, typer.Argument(help="A name for the gateway, such as its machine's.")],
    out: Annotated[Path, typer.Option(help="The folder to write, which must not exist.")],
    host: Annotated[
        list[str] | None,
        typer.Option(help="A name or an address by which clients call it, besides NAME. Repeat it for more."),
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write the certificate and the settings for a gateway on a machine that has no server."""
    from llmgw.server import growth

    file = growth.issue_gateway(load_config(config), name, out, host or [])
    say(
        f"Wrote {out}\nNext: copy it to the gateway's machine, and run `llmgw gateway run --config {file}` there"
    )
    if as_json:
        show_json({"name": name, "config": str(file)})


def revoke_gateway(
    name: Annotated[str, typer.Argument(help="As given to `issue-gateway`.")], config: ConfigOption = None
) -> None:
    """Revoke a gateway's certificate. It stops serving, and runners refuse it."""
    from llmgw.server import growth

    growth.revoke_gateway(load_config(config), name)
    say(
        f"Revoked the certificate of gateway {name}. Runners refuse it once their node has heard from a server. "
        "If its machine is in other hands, also change the `api_key` of any model that has endpoints"
    )
