"""The keys that applications give the gateway."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from llmgw.cli import revoking
from llmgw.cli.config import pass_down
from llmgw.cli.ctl import limits
from llmgw.cli.ctl.limits import ModelsOption, TokensOption, model_names
from llmgw.cli.output import ago, show_table
from llmgw.cli.session import Session, command
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_duration

app = typer.Typer(help="Create, list, change and revoke API keys.", no_args_is_help=True, callback=pass_down)

KeyArgument = Annotated[str, typer.Argument(metavar="NAME", help="The key's name.")]
AccountOption = Annotated[str | None, typer.Option(metavar="LOGIN", help="The account that has the key.")]
GroupOption = Annotated[
    str | None,
    typer.Option("--group", metavar="GROUP", help="The group that it charges: one of its account's."),
]
RpmOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Requests a minute.")]
TpmOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Tokens a minute.")]
ConcurrentOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Requests at a time.")]
LoginArgument = Annotated[str | None, typer.Argument(metavar="[LOGIN]", help="The account.")]
EveryoneOption = Annotated[
    bool, typer.Option("--everyone", help="Each account that has no allowance of its own.")
]

_LIMITS = ["MODELS", "RPM", "TPM", "CONCURRENT"]


def _life(text: str | None, *, dates: bool) -> float | None:
    if text is None:
        return None
    from llmgw.proto.units import parse_duration

    try:
        life = parse_duration(text)
    except ValueError as error:
        life = None
        with suppress(ValueError, OverflowError, OSError):
            life = datetime.fromisoformat(text).timestamp() - time.time() if dates else None
        if life is None:
            or_date = ", or a date such as 2030-03-01" if dates else ""
            raise BadInput(f"--expires: {error}{or_date}") from None
    if life is None or life <= 0:
        raise BadInput(f"--expires: {text!r} is not in the future")
    return life


def _limits(item: dict[str, Any]) -> list[object]:
    models = limits.models_in_words(item.get("allowed_models", item["models"]))
    return [models, item["rpm"], item["tpm"], item["concurrent"]]


@app.command()
@command()
def create(
    session: Session,
    name: KeyArgument,
    account: AccountOption = None,
    group: GroupOption = None,
    tokens: TokensOption = None,
    models: ModelsOption = None,
    rpm: RpmOption = None,
    tpm: TpmOption = None,
    concurrent: ConcurrentOption = None,
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90d, or 2030-03-01.")] = None,
) -> None:
    """Make a key and print it, this once."""
    from llmgw.proto.actions.keys import CREATE_KEY

    rates = {"rpm": rpm, "tpm": tpm, "concurrent": concurrent}
    session.run(
        CREATE_KEY,
        name=name,
        account=account,
        group=group,
        budget=None if limits.is_none(tokens) else tokens,
        models=model_names(models),
        expires=_life(expires, dates=True),
        **rates,
    )


@app.command("set")
@command(dry_run=True)
def change(
    session: Session,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The key's name, or its listed prefix.")],
    account: AccountOption = None,
    group: GroupOption = None,
    no_group: Annotated[
        bool,
        typer.Option("--no-group", help="Charge no group. For admins, and only if its account has none."),
    ] = False,
    tokens: TokensOption = None,
    models: ModelsOption = None,
    all_models: limits.AllModelsOption = False,
    rpm: Annotated[str | None, typer.Option(metavar="N", help="Requests a minute, or `none`.")] = None,
    tpm: Annotated[str | None, typer.Option(metavar="N", help="Tokens a minute, or `none`.")] = None,
    concurrent: Annotated[
        str | None, typer.Option(metavar="N", help="Requests at a time, or `none`.")
    ] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 90d from now, 2030-03-01, or `never`.")
    ] = None,
) -> None:
    """Change what is given, and keep the rest. The key itself stays the same."""
    from llmgw.proto.actions.keys import CHANGE_KEY

    fields = limits.changes(budget=tokens, rpm=rpm, tpm=tpm, concurrent=concurrent, expires=expires)
    fields["expires"] = _life(fields.get("expires"), dates=True)
    fields["clear"] += [field for field, given in (("group", no_group), ("models", all_models)) if given]
    session.run(CHANGE_KEY, name=name, account=account, group=group, models=model_names(models), **fields)


def _state(key: dict[str, Any]) -> str:
    if key["state"] == "blocked":
        return "blocked: needs a group"
    if key["state"] == "suspended":
        return "suspended: its holder must sign in"
    if key["state"] != "active":
        return f"{key['state']} {ago(key['revoked_at' if key['state'] == 'revoked' else 'expires_at'])}"
    if key["expires_at"] is None:
        return "active"
    return f"active for {format_duration(max(0, round(key['expires_at'] - time.time())))}"


@app.command("list")
@command()
def list_keys(
    session: Session,
    account: AccountOption = None,
) -> None:
    """List the keys."""
    found = session.client.get("/keys", account=account)

    def row(key: dict[str, Any]) -> list[object]:
        whose = [key["name"], key["account"], key["group"], key["prefix"]]
        used = ago(key["used_at"]) if key["used_at"] else "never"
        return [*whose, *_limits(key), key["budget"], ago(key["created_at"]), used, _state(key)]

    session.show_table(
        found,
        ["NAME", "ACCOUNT", "GROUP", "PREFIX", *_LIMITS, "TOKENS", "CREATED", "USED", "STATE"],
        row,
        empty="No keys; make one with `llmgw ctl keys create NAME`.",
    )


@app.command(context_settings=revoking.SETTINGS)
@command(dry_run=True)
def revoke(
    session: Session,
    which: Annotated[
        list[str],
        typer.Argument(metavar="NAME|PREFIX|KEY", help="One key. `-` reads it from standard input."),
    ],
    account: AccountOption = None,
) -> None:
    """Make the gateway refuse a key from now on."""
    from llmgw.proto.actions.keys import REVOKE_ANY_KEY

    session.run(REVOKE_ANY_KEY, which=revoking.one_of(which), account=account)


def _show_allowances(found: list[dict[str, Any]]) -> None:
    from llmgw.proto.units import parse_duration

    def row(each: dict[str, Any]) -> list[object]:
        life = each["expires"] and format_duration(parse_duration(each["expires"]))
        return [
            "(everyone)" if each["account"] == "*" else each["account"],
            each["keys"],
            *_limits(each),
            life,
        ]

    empty = "No allowance, so only admins make keys, and the members of a group with a budget; "
    empty += "an admin can run `llmgw ctl keys allow LOGIN`."
    show_table(["ACCOUNT", "KEYS", *_LIMITS, "EXPIRES"], map(row, found), empty=empty)


def _whom(login: str | None, everyone: bool) -> str | None:
    if everyone == (login is not None):
        raise BadInput("give either a LOGIN or --everyone")
    return "*" if everyone else login


@app.command()
@command(dry_run=True)
def allow(
    session: Session,
    login: LoginArgument = None,
    everyone: EveryoneOption = False,
    keys: Annotated[int, typer.Option(metavar="N", min=0, help="Keys at a time; 0 for no new ones.")] = 5,
    models: ModelsOption = None,
    rpm: RpmOption = None,
    tpm: TpmOption = None,
    concurrent: ConcurrentOption = None,
    expires: Annotated[str | None, typer.Option(metavar="D", help="A key's longest life, as 90d.")] = None,
) -> None:
    """Let an account make keys of its own, each up to these limits. Replaces its earlier allowance."""
    from llmgw.proto.actions.keys import SET_ALLOWANCE

    rates = {"rpm": rpm, "tpm": tpm, "concurrent": concurrent}
    account, life = _whom(login, everyone), _life(expires, dates=False)
    session.run(SET_ALLOWANCE, account=account, keys=keys, models=model_names(models), expires=life, **rates)


@app.command()
@command(dry_run=True)
def disallow(session: Session, login: LoginArgument = None, everyone: EveryoneOption = False) -> None:
    """Remove an allowance. The keys that were made under it stay as they are."""
    from llmgw.proto.actions.keys import REMOVE_ALLOWANCE

    session.run(REMOVE_ALLOWANCE, account=_whom(login, everyone))


@app.command()
@command()
def allowances(session: Session) -> None:
    """List what accounts may give the keys that they make."""
    session.show(session.client.get("/key-allowances"), _show_allowances)
