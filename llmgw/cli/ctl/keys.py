"""The keys that applications give the gateway."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from llmgw.cli import revoking
from llmgw.cli.client import connect
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, TokenFileOption, pass_down
from llmgw.cli.ctl.moves import DryRunOption, try_out
from llmgw.cli.output import ago, one_line, say, show, show_json, show_table
from llmgw.util.errors import BadInput
from llmgw.util.readable import format_duration

app = typer.Typer(help="Create, list and revoke API keys.", no_args_is_help=True, callback=pass_down)

KeyArgument = Annotated[str, typer.Argument(metavar="NAME", help="The key's name.")]
AccountOption = Annotated[str | None, typer.Option(metavar="LOGIN", help="The account that has the key.")]
ModelsOption = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Only these models or aliases. Default: all.")
]
RpmOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Requests a minute.")]
TpmOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Tokens a minute.")]
ConcurrentOption = Annotated[int | None, typer.Option(metavar="N", min=1, help="Requests at a time.")]

_LIMITS = ["MODELS", "RPM", "TPM", "CONCURRENT"]


def _names(given: list[str] | None) -> list[str] | None:
    names = list(
        dict.fromkeys(name.strip() for each in given or () for name in each.split(",") if name.strip())
    )
    # An unset variable in a script must not make a key for everything.
    if given and not names:
        raise BadInput("--models names no model; write --models A,B, or leave it out to allow all")
    return names or None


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
            raise BadInput(f"--expires: {error}" + ", or a date such as 2030-03-01" * dates) from None
    if life is None or life <= 0:
        raise BadInput(f"--expires: {text!r} is not in the future")
    return life


def _limits(item: dict[str, Any]) -> list[object]:
    models = "all" if item["models"] is None else ",".join(item["models"]) or "none"
    return [models, item["rpm"], item["tpm"], item["concurrent"]]


@app.command()
def create(
    name: KeyArgument,
    account: AccountOption = None,
    models: ModelsOption = None,
    rpm: RpmOption = None,
    tpm: TpmOption = None,
    concurrent: ConcurrentOption = None,
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 90d, or 2030-03-01.")] = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Make a key and print it, this once."""
    request = {"name": name, "account": account, "models": _names(models), "rpm": rpm, "tpm": tpm}
    request |= {"concurrent": concurrent}
    made = connect(config, admin, token_file).post(
        "/keys", {**request, "expires": _life(expires, dates=True)}
    )
    for note in made["notes"]:
        say(one_line(note))
    if as_json:
        show_json(made)
        return
    show(made["key"])
    say("Keep this key: only its hash is stored, so it cannot be shown again.")


def _state(key: dict[str, Any]) -> str:
    if key["state"] != "active":
        return f"{key['state']} {ago(key['revoked_at' if key['state'] == 'revoked' else 'expires_at'])}"
    if key["expires_at"] is None:
        return "active"
    return f"active for {format_duration(max(0, round(key['expires_at'] - time.time())))}"


@app.command("list")
def list_keys(
    account: AccountOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List the keys."""
    found = connect(config, admin, token_file).get("/keys", account=account)
    if as_json:
        show_json(found)
        return
    show_table(
        ["NAME", "ACCOUNT", "PREFIX", *_LIMITS, "CREATED", "STATE"],
        ([k["name"], k["account"], k["prefix"], *_limits(k), ago(k["created_at"]), _state(k)] for k in found),
        empty="No keys; make one with `llmgw ctl keys create NAME`.",
    )


@app.command(context_settings=revoking.SETTINGS)
def revoke(
    which: Annotated[
        list[str],
        typer.Argument(metavar="NAME|PREFIX|KEY", help="One key. `-` reads it from standard input."),
    ],
    account: AccountOption = None,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Make the gateway refuse a key from now on."""
    request = {"which": revoking.one_of(which), "account": account}
    key = connect(config, admin, token_file).post("/keys/revoke", request)
    if as_json:
        show_json(key)
    else:
        show(one_line(f"{key['name']}: revoked"))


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

    empty = "No allowance, so only admins make keys; an admin can run `llmgw ctl keys allow LOGIN`."
    show_table(["ACCOUNT", "KEYS", *_LIMITS, "EXPIRES"], map(row, found), empty=empty)


@app.command()
def allow(
    login: Annotated[str | None, typer.Argument(metavar="[LOGIN]", help="The account.")] = None,
    everyone: Annotated[
        bool, typer.Option("--everyone", help="Each account that has no allowance of its own.")
    ] = False,
    keys: Annotated[int, typer.Option(metavar="N", min=0, help="Keys at a time; 0 for no new ones.")] = 5,
    models: ModelsOption = None,
    rpm: RpmOption = None,
    tpm: TpmOption = None,
    concurrent: ConcurrentOption = None,
    expires: Annotated[str | None, typer.Option(metavar="D", help="A key's longest life, as 90d.")] = None,
    dry_run: DryRunOption = False,
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Let an account make keys of its own, each up to these limits. Replaces its earlier allowance."""
    if everyone == (login is not None):
        raise BadInput("give either a LOGIN or --everyone")
    request = {
        "account": "*" if everyone else login,
        "keys": keys,
        "models": _names(models),
        "rpm": rpm,
        "tpm": tpm,
        "concurrent": concurrent,
        "expires": _life(expires, dates=False),
    }
    client = connect(config, admin, token_file)
    if dry_run:
        try_out(client, "/key-allowances", request, as_json=as_json)
        return
    allowance = client.post("/key-allowances", request)
    if as_json:
        show_json(allowance)
    else:
        _show_allowances([allowance])


@app.command()
def allowances(
    as_json: JsonOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """List what accounts may give the keys that they make."""
    (show_json if as_json else _show_allowances)(connect(config, admin, token_file).get("/key-allowances"))
