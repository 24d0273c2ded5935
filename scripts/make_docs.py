"""Writes the manual's generated pages from the commands, the admin routes and the settings. `make docs` runs it."""

import ast
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperGroup

from llmgw.api import openapi
from llmgw.api.app import PREFIX, with_routes
from llmgw.cli.main import app
from llmgw.config import load_file
from llmgw.config.fleet_file import FleetFile
from llmgw.config.server import ServerConfig
from llmgw.proto import units
from llmgw.proto.agent_config import AgentConfig
from llmgw.proto.models import ModelSpec
from llmgw.util import readable

REFERENCE = Path(__file__).resolve().parents[1] / "docs" / "reference"
NOTICE = "<!-- `make docs` writes this page from the source. Do not edit it. -->"
CONNECTION = ("--config", "--admin", "--token-file")
DRY_RUN = f"{PREFIX}/dry-run/"
SHARED_FROM = 6
"""An option that this many commands have, with the same help, is described once."""


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def page(title: str, *blocks: str) -> str:
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def commands(command: Any = None, path: str = "llmgw") -> Iterator[tuple[str, Any]]:
    """Each command and group that `--help` shows, by the words that call it."""
    command = command or typer.main.get_command(app)
    yield path, command
    if not isinstance(command, TyperGroup):
        return
    context = typer.Context(command)
    for name in sorted(command.list_commands(context)):
        child = command.get_command(context, name)
        if not child.hidden:
            yield from commands(child, f"{path} {name}")


def spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return str(parameter.metavar or parameter.name.upper())
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    if parameter.is_flag:
        return names
    choices = "|".join(map(str, getattr(parameter.type, "choices", ())))
    return f"{names} {parameter.metavar or choices or parameter.name.upper()}"


def explanation(parameter: Any) -> str:
    text = one_line(parameter.help)
    if parameter.default and not isinstance(parameter.default, bool) and "Default" not in text:
        text += f" Default: {parameter.default}."
    return f"- `{spelling(parameter)}`: {text}"


def own_parameters(command: Any) -> list[Any]:
    shown = [each for each in command.params if not getattr(each, "hidden", False)]
    if any("--admin" in each.opts for each in shown):
        return [each for each in shown if each.opts[0] not in CONNECTION]
    return shown


def cli_page() -> str:
    found = dict(commands())
    uses = Counter(explanation(each) for command in found.values() for each in own_parameters(command))
    shared = [line for line, count in uses.items() if count >= SHARED_FROM and line.startswith("- `-")]
    blocks = [
        "[Conventions](conventions.md) has the exit statuses, and says how a command finds the server. "
        "Every command that talks to a server takes these options:",
        "\n".join(explanation(each) for each in found["llmgw ctl"].params if each.opts[0] in CONNECTION),
        "These options mean the same in each command that shows them in brackets:",
        "\n".join(shared),
    ]
    for path, command in found.items():
        synopsis, described = [path], []
        for parameter in own_parameters(command):
            if parameter.required or parameter.param_type_name == "argument":
                synopsis.append(spelling(parameter).rpartition(", ")[2])
            elif explanation(parameter) in shared or not parameter.help:
                synopsis.append(f"[{spelling(parameter)}]")
            if parameter.help and explanation(parameter) not in shared:
                described.append(explanation(parameter))
        usage = f"`{' '.join(synopsis)}`" if len(synopsis) > 1 else ""
        level = "##" if path.count(" ") <= 1 else "###"
        blocks += [f"{level} {path}", usage, one_line(command.help), "\n".join(described)]
    return page("Commands", *blocks)


def body_fields(schema: dict[str, Any], schemas: dict[str, Any]) -> list[tuple[str, bool]]:
    """Each field's name, and whether it is required."""
    if "$ref" in schema:
        return body_fields(schemas[schema["$ref"].rpartition("/")[2]], schemas)
    if "anyOf" in schema:
        return [field for choice in schema["anyOf"] for field in body_fields(choice, schemas)]
    return [(name, name in schema.get("required", ())) for name in schema.get("properties", ())]


def inputs(operation: dict[str, Any], schemas: dict[str, Any]) -> str:
    parameters = operation.get("parameters", ())
    query = [
        (f"?{each['name']}", each["required"])
        for each in parameters
        if each["in"] == "query" and each["name"] != "explain"
    ]
    body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
    fields = query + body_fields(body, schemas)
    return ", ".join(f"**`{name}`**" if required else f"`{name}`" for name, required in fields)


def admin_api_page() -> str:
    document = openapi.document(with_routes())
    rows = []
    for path, operations in sorted(document["paths"].items()):
        if path.startswith(DRY_RUN):
            continue
        dry_runs = document["paths"].get(path.replace(f"{PREFIX}/", DRY_RUN), {})
        for method, operation in operations.items():
            # The description's last paragraph names the role, which has a column of its own.
            remarks = operation["description"].rpartition("\n\n")[0]
            does = one_line(f"{operation['summary']}. {remarks}")
            fields = inputs(operation, document["components"]["schemas"])
            dry_run = "yes" if path.startswith(PREFIX) and method in dry_runs else ""
            rows.append([f"`{method.upper()} {path}`", operation["x-role"], does, fields, dry_run])
    return page(
        "Admin API",
        "[Conventions](conventions.md#the-admin-api) says how to call these routes. Each needs at least the "
        "[role](../guides/accounts.md#roles) that is shown, and an `open` one needs no token. Fields go in a JSON "
        "body, or in the query if they start with `?`. Bold ones are required. `/api/v1/openapi.json` has their "
        "types, and the answers. A route with a dry run takes the same request under `/api/v1/dry-run/`.",
        table(["Route", "Role", "Does", "Fields", "Dry run"], rows),
    )


def docstrings(model: type[BaseModel]) -> dict[str, str]:
    """The text under each field, also of the inherited ones."""
    found = {}
    for each in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(each)).body
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = one_line(text)
    return found


def constraint(metadata: Sequence[Any], name: str) -> Any:
    flat = [each for item in metadata for each in getattr(item, "metadata", [item])]
    return next((getattr(each, name) for each in flat if hasattr(each, name)), None)


AMOUNTS = {
    units.parse_duration: ("duration", readable.format_duration),
    units.parse_size: ("size", readable.format_size),
    units.parse_power: ("power", readable.format_power),
}
TYPES = {bool: "boolean", int: "number", float: "number", str: "text", Path: "path", list: "list"}


def value_kinds(annotation: Any, metadata: Sequence[Any] = ()) -> list[str]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return value_kinds(arguments[0], [*arguments[1:], *metadata])
    if origin in (Union, UnionType):
        return [kind for each in arguments if each is not NoneType for kind in value_kinds(each, metadata)]
    if origin is Literal:
        return [f"`{each}`" for each in arguments]
    if amount := AMOUNTS.get(constraint(metadata, "func")):
        return [amount[0]]
    if (most := constraint(metadata, "le")) is not None:
        return [f"{constraint(metadata, 'ge'):,} to {most:,}"]
    kind = TYPES.get(origin or annotation, "mapping")
    if origin and (most := constraint(metadata, "max_length")):
        return [f"{kind} of up to {most}"]
    return [kind]


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory or field.default is None:
        return ""
    if amount := AMOUNTS.get(constraint(field.metadata, "func")):
        return f"`{amount[1](field.default)}`"
    if isinstance(field.default, bool):
        return f"`{str(field.default).lower()}`"
    return f"`{field.default}`"


def nested(annotation: Any) -> Iterator[type[BaseModel]]:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for each in get_args(annotation):
        yield from nested(each)


def settings_blocks(model: type[BaseModel], described: set[type], path: str = "") -> list[str]:
    """A table of the model's keys, and a section for each mapping in it that is not yet in `described`."""
    inherited = {name for base in model.__mro__ if base in described for name in base.model_fields}
    described.add(model)
    texts, rows, sections = docstrings(model), [], []
    for name, field in model.model_fields.items():
        if name in inherited:
            continue
        key = field.alias or name
        meaning, stated, default = texts.get(name, "").partition(" Default: ")
        kinds = ", ".join(value_kinds(field.annotation, field.metadata))
        default = default.removesuffix(".") if stated else default_of(field)
        rows.append([f"`{path}{key}`", kinds, default, meaning])
        for inner in nested(field.annotation):
            if inner not in described:
                place = f"{path}{key}.NAME" if get_origin(field.annotation) is dict else f"{path}{key}"
                sections += [f"## `{place}`", *settings_blocks(inner, described, f"{place}.")]
    return [table(["Key", "Value", "Default", "Meaning"], rows), *sections]


SETTINGS = {
    "server-settings.md": (
        "Server settings",
        ServerConfig,
        "These are the keys of `server.yaml`, which the server and the gateway read as they start. "
        "After a change, run `sudo llmgw server init`.",
    ),
    "agent-settings.md": (
        "Agent settings",
        AgentConfig,
        "These are the keys of a node's `agent.yaml`, which `llmgw node add` writes. After a change, "
        "restart the agent, which stops no engine.",
    ),
    "model-settings.md": (
        "Model settings",
        ModelSpec,
        "A file for `llmgw ctl apply` has a list under `models`. These are the keys of each entry.",
    ),
    "fleet-file.md": (
        "Fleet file",
        FleetFile,
        "`llmgw plan` reads this file, and `llmgw ctl export` writes it. [Placement](placement.md) has an example. "
        "A model here also takes the [model settings](model-settings.md).",
    ),
}
LOAD_FILE = f"""\
## The load file

`llmgw plan --replay` reads this CSV, and `llmgw ctl export --load` writes it. It has a column `time`, and one for each
model with its requests in flight. Between rows, the load changes in a straight line.

```csv
time,chat,coder
2026-03-02T09:00:00Z,40,12.5
2026-03-02T09:10:00Z,96,0
```

| Part | How it is read |
| --- | --- |
| File | UTF-8 or UTF-16, with commas, semicolons, tabs or bars, and rows in any order. \
At most {load_file.MAX_BYTES >> 20} MiB and {load_file.MAX_DAYS} days. |
| Time | A date and time, in UTC unless it has an offset; seconds or milliseconds since 1970; or a spreadsheet's day \
number. `03/02/2026` is refused unless the other rows show which is the month. |
| Number | With a decimal point or comma. `1,234` and `1.234` are refused unless the file shows which they have. |
| Empty cell | A row with only a time is unknown, and is skipped with a warning. Any other empty load is refused. |
| Model with no column | It gets no requests, with a warning. |
| Column of no model | It is left out with a warning. If it has numbers and a model has no column, it is refused as \
misspelt. |"""


def pages() -> dict[Path, str]:
    found = {REFERENCE / "cli.md": cli_page(), REFERENCE / "admin-api.md": admin_api_page()}
    described: set[type] = set()
    for name, (title, model, opening) in SETTINGS.items():
        opening += " [Conventions](conventions.md#yaml-files) says how to write values."
        closing = [LOAD_FILE] if model is FleetFile else []
        found[REFERENCE / name] = page(title, opening, *settings_blocks(model, described), *closing)
    return found


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text)
