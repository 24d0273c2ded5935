"""Groups of accounts, with their models and budgets."""

from functools import partial
from typing import Annotated, Any

import typer

from llmgw.cli.ctl import limits
from llmgw.cli.ctl.budgets import SPENDING, spending_cells
from llmgw.cli.ctl.declared import group_app
from llmgw.cli.output import show_table
from llmgw.cli.session import Session, command

app = group_app("groups", help="Groups of accounts, with their models and token budgets.")


@app.command("set")
@command(dry_run=True)
def change(
    session: Session,
    name: Annotated[str, typer.Argument(metavar="GROUP", help="The group's name. Capitals count.")],
    tokens: limits.TokensOption = None,
    models: limits.ModelsOption = None,
    all_models: limits.AllModelsOption = False,
) -> None:
    """Add a group, or change what is given and keep the rest."""
    from llmgw.proto.actions.groups import SET_GROUP

    fields = limits.changes(budget=tokens)
    if all_models:
        fields["clear"].append("models")
    session.run(SET_GROUP, name=name, models=limits.model_names(models), **fields)


def _show(session: Session, found: list[dict[str, Any]]) -> None:
    statuses = {each["name"]: each for each in session.client.get("/budgets") if each["kind"] == "group"}

    def row(group: dict[str, Any]) -> list[object]:
        spending = spending_cells(statuses.get(group["name"]))
        models = limits.models_in_words(group["models"])
        return [group["name"], group["members"], group["budget"], *spending, models]

    show_table(
        ["NAME", "MEMBERS", "TOKENS", *SPENDING, "MODELS"],
        map(row, found),
        empty="No groups; an admin adds one with `llmgw ctl groups set NAME`.",
    )


@app.command("list")
@command()
def list_groups(session: Session) -> None:
    """List the groups. The role `user` sees only its own."""
    session.show(session.client.get("/groups"), partial(_show, session))
