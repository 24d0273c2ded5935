"""The options that keys, groups and accounts share. The value `none` takes a limit away."""

from typing import Annotated, Any

import typer

from llmgw.util.errors import BadInput

ModelsOption = Annotated[
    list[str] | None, typer.Option(metavar="A,B", help="Only these models or aliases. Default: all.")
]
AllModelsOption = Annotated[bool, typer.Option("--all-models", help="Take the list of models away.")]
TokensOption = Annotated[
    str | None, typer.Option(metavar="BUDGET", help="A budget, such as 500M/month or 2M/day, or `none`.")
]


def model_names(given: list[str] | None) -> list[str] | None:
    # An unset variable in a script must not make a key for everything.
    if given and not "".join(given).replace(",", "").strip():
        raise BadInput("--models names no model; write --models A,B, or leave it out to allow all")
    return given or None


def is_none(text: str | None) -> bool:
    return text is not None and text.strip().lower() in ("none", "never")


def changes(**typed: str | None) -> dict[str, Any]:
    """The fields of a request that changes limits, with `clear` for those that are taken away."""
    clear = [name for name, text in typed.items() if is_none(text)]
    return {name: text for name, text in typed.items() if name not in clear} | {"clear": clear}


def models_in_words(models: list[str] | None) -> str:
    return "all" if models is None else ",".join(models) or "none"
