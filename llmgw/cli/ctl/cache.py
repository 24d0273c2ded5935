"""The server's cache."""

from typing import Annotated, Any

import typer

from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption, pass_down
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.util.readable import format_size

app = typer.Typer(help="See and free the server's cache.", no_args_is_help=True, callback=pass_down)
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Say what would go, and remove nothing.")]


@app.command("list")
def list_entries(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List what the cache holds, what needs it, and what is an only copy."""
    view = connect(config, admin, token_file).get("/cache")
    if as_json:
        show_json(view["entries"])
        return
    rows = [
        (
            entry["id"],
            entry["kind"],
            format_size(entry["size"]),
            "yes" if entry["only_copy"] else "no",
            ", ".join(entry["needed_by"]),
            entry["source"],
        )
        for entry in view["entries"]
    ]
    show_table(("ID", "KIND", "SIZE", "ONLY COPY", "NEEDED BY", "SOURCE"), rows, empty="The cache is empty.")
    say(
        f"{view['folder']} holds {format_size(sum(entry['size'] for entry in view['entries']))}. Its disk has "
        f"{format_size(view['free'])} free, of which {format_size(view['reserve'])} is the reserve."
    )


@app.command()
def prune(
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Remove what no model or rollback needs. An only copy stays."""
    _report(connect(config, admin, token_file).post("/cache/prune", {"dry_run": dry_run}), as_json)


@app.command()
def remove(
    ids: Annotated[list[str], typer.Argument(metavar="ID...", help="As `llmgw ctl cache list` shows them.")],
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Remove entries that nothing needs, for good if they are only copies."""
    _report(
        connect(config, admin, token_file).post("/cache/remove", {"ids": ids, "dry_run": dry_run}), as_json
    )


def _report(pruned: dict[str, Any], as_json: bool) -> None:
    if as_json:
        show_json(pruned)
        return
    removed, freed = ("would remove", "would free") if pruned["dry_run"] else ("removed", "freed")
    for entry in pruned["removed"]:
        show(one_line(f"{removed} {entry['source']} ({entry['kind']}, {format_size(entry['size'])})"))
    show(f"{freed} {format_size(pruned['freed'])}" if pruned["removed"] else "nothing in the cache is unused")
    for entry in pruned["only_copies"]:
        say(
            one_line(
                f"Kept {entry['source']} ({format_size(entry['size'])}), which is an only copy. "
                f"`llmgw ctl cache remove {entry['id']}` deletes it for good."
            )
        )
