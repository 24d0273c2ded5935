"""The server's cache."""

from llmgw.cli.ctl.declared import group_app
from llmgw.cli.output import say, show_json, show_table
from llmgw.cli.session import Session, command
from llmgw.util.readable import format_size

app = group_app("cache", help="See and free the server's cache.")


@app.command("list")
@command()
def list_entries(session: Session) -> None:
    """List what the cache holds, what needs it, and what is an only copy."""
    view = session.client.get("/cache")
    if session.as_json:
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
