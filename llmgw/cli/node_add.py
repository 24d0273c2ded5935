"""`llmgw node add`."""

import getpass
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llmgw.cli.client import Admin
from llmgw.cli.config import expand_home
from llmgw.cli.follow import follow, how_to_attach, refuse_failed
from llmgw.cli.output import one_line, say, show, show_json, show_table
from llmgw.cli.progress import View
from llmgw.cli.session import Session, command
from llmgw.util import host_lists
from llmgw.util.errors import BadInput, LlmgwError, Refused

if TYPE_CHECKING:
    from llmgw.proto.onboarding import AddRequest

ServerOption = Annotated[
    list[str] | None,
    typer.Option(
        "--server",
        metavar="HOST[:PORT]",
        help="Where the node reaches the server; repeatable or with commas.",
    ),
]


def split_commas(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or [] for part in value.split(",") if part.strip()]


def _on_node(help: str) -> Any:
    return typer.Option(metavar="PATH", help=f"{help}, as an absolute path on the node.")


@command(follows=True)
def add(
    session: Session,
    addresses: Annotated[list[str], typer.Argument(metavar="[user@]address[:port]...")],
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Its id. Default: its hostname.")] = None,
    ssh_user: Annotated[str | None, typer.Option(metavar="USER", help="Default: whoever ran sudo.")] = None,
    identity: Annotated[
        Path | None, typer.Option("--identity", "-i", metavar="FILE", help="A private key.")
    ] = None,
    known_hosts: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the server's user's.")
    ] = None,
    server: ServerOption = None,
    mgmt_addr: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Where its runners listen.")
    ] = None,
    mgmt_if: Annotated[str | None, typer.Option(metavar="INTERFACE", help="The same, by interface.")] = None,
    runner_ports: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Its runners' ports. Default: 59000-59499.")
    ] = None,
    fabric: Annotated[list[str] | None, typer.Option(metavar="NAME:ADAPTER,...", help="Repeatable.")] = None,
    llamacpp_bin: Annotated[str | None, _on_node("Your own llama-server")] = None,
    vllm_bin: Annotated[str | None, _on_node("Your own vllm")] = None,
    sglang_python: Annotated[str | None, _on_node("A Python that has SGLang")] = None,
    nvidia_smi: Annotated[str | None, _on_node("nvidia-smi")] = None,
    ib_root: Annotated[str | None, _on_node("The adapters' folder in sysfs")] = None,
    pki: Annotated[str | None, _on_node("The folder for its key and certificate")] = None,
    disable_engine: Annotated[list[str] | None, typer.Option(metavar="ENGINE", help="Repeatable.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Repeatable.")] = None,
    serve: Annotated[
        bool | None, typer.Option("--serve/--no-serve", help="Whether it takes replicas.")
    ] = None,
    node_exporter: Annotated[
        bool | None, typer.Option("--node-exporter/--no-node-exporter", help="Prometheus' node exporter.")
    ] = None,
    releases: Annotated[
        str | None, typer.Option(metavar="DIR|URL", help="Take the bundle from there.")
    ] = None,
    ignore_checks: Annotated[
        bool, typer.Option("--ignore-checks", help="Go on despite doctor's problems or blocked ports.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for every engine, not only llama.cpp.")] = False,
) -> None:
    """Turn machines into nodes, over ssh. Running it again is safe, and keeps earlier flags' values."""
    from llmgw.proto.actions.nodes import ADD_NODES
    from llmgw.proto.ports import RUNNER_PORTS

    if wait and session.no_wait:
        raise BadInput("give --wait or --no-wait, not both")
    paths = {"llamacpp_bin": llamacpp_bin, "vllm_bin": vllm_bin, "sglang_python": sglang_python}
    paths |= {"nvidia_smi": nvidia_smi, "ib_root": ib_root, "pki": pki}
    for key, path in paths.items():
        if path and not path.startswith("/"):
            raise BadInput(f"--{key.replace('_', '-')} is a path on the node, so it must start with /")
    settings: dict[str, Any] = paths | {"mgmt_addr": mgmt_addr, "mgmt_if": mgmt_if, "serve": serve}
    settings |= {"node_exporter": node_exporter, "labels": label and dict(map(_parse_label, label))}
    settings |= {"fabrics": fabric and [each for each in fabric if each]}
    settings |= {"disable_engines": disable_engine and split_commas(disable_engine)}
    settings |= {"runner_ports": str(RUNNER_PORTS) if runner_ports == "" else runner_ports}
    interactive = sys.stdin.isatty() and sys.stderr.isatty() and not (session.no_wait or session.as_json)
    request = {
        "addresses": [each for given in addresses for each in _expanded(given)],
        "node": node,
        "login": {"user": ssh_user, "identity": _here(identity), "known_hosts": _here(known_hosts)},
        "caller": _caller(),
        "ssh_agent": _callers_agent(),
        "servers": split_commas(server),
        # An empty value clears what an earlier run set.
        "settings": {
            key: None if value == "" else value for key, value in settings.items() if value is not None
        },
        "releases": releases_place(releases),
        "ignore_checks": ignore_checks,
        "wait_for_all": wait,
        "interactive": interactive,
    }
    checked = _checked(request)
    client = session.client
    started = [each.model_dump() for each in client.perform(ADD_NODES, checked).result]
    ids = [each["operation"] for each in started]
    if session.no_wait:
        say(f"Follow it with {how_to_attach(client, ids)}")
        if session.as_json:
            show_json(started)
    else:
        _conclude(
            started, _follow(client, started, plain=session.plain, interactive=interactive), session.as_json
        )


def _parse_label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"{text!r} is not a label; write key=value, such as llmgw.io/rack=r1")
    return key, value


def _expanded(address: str) -> list[str]:
    """Brackets hold either the numbers of a host list, or an IPv6 address."""
    return (
        host_lists.expand(address) if "[" in address and not re.search(r"\[[^\]]*:", address) else [address]
    )


def _checked(request: dict[str, Any]) -> "AddRequest":
    from pydantic import ValidationError

    from llmgw.config.problems import explain
    from llmgw.proto.onboarding import AddRequest

    try:
        return AddRequest.model_validate(request)
    except ValidationError as error:
        raise BadInput(explain(error, AddRequest).removeprefix("settings.")) from None


def _here(path: Path | None) -> str | None:
    return str(expand_home(path).absolute()) if path else None


def releases_place(given: str | None) -> str | None:
    """`--releases` for the server: a URL as it is, and a folder by its absolute path."""
    return _here(Path(given)) if given and "://" not in given else given


def _caller() -> str | None:
    with suppress(KeyError, OSError):
        name = os.environ.get("SUDO_USER") or getpass.getuser()
        return name if re.fullmatch(r"\w[\w.@-]*", name, re.ASCII) else None
    return None


def _callers_agent() -> str | None:
    """sudo drops SSH_AUTH_SOCK, but the process that ran sudo for the caller still has it."""
    if socket := os.environ.get("SSH_AUTH_SOCK"):
        return socket
    if not (caller := os.environ.get("SUDO_UID", "")).isdigit():
        return None
    import psutil

    with suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents():
            if socket := parent.environ().get("SSH_AUTH_SOCK"):
                return socket if Path(socket).stat().st_uid == int(caller) else None
            if parent.uids().effective == int(caller):
                break
    return None


def _follow(client: Admin, started: list[View], *, plain: bool, interactive: bool) -> list[View]:
    from llmgw.proto.actions.nodes import NAME_FABRICS

    ids = [each["operation"] for each in started]
    answered: set[tuple[str, str]] = set()
    by_identity: dict[str, str | None] = {}

    def open_questions(view: View) -> list[View]:
        asks = interactive and view["state"] == "running"
        return [each for each in view["question"] if asks and (view["id"], each["name"]) not in answered]

    seen: set[tuple[str, str]] = set()
    while True:
        views = follow(
            client, ids, plain=plain, pause_for=lambda view: bool(open_questions(view)), notes_seen=seen
        )
        if not any(open_questions(view) for view in views):
            return views
        for each, view in zip(started, views, strict=True):
            names = {}
            for suggestion in open_questions(view):
                if suggestion["identity"] not in by_identity:
                    names[suggestion["name"]] = name = _ask(each["address"], suggestion)
                    by_identity |= {suggestion["identity"]: name} if suggestion["identity"] else {}
                else:
                    names[suggestion["name"]] = name = by_identity[suggestion["identity"]]
                    say(
                        one_line(
                            f"{each['address']} reports the same fabric, so it gets the same answer: {name or '-'}"
                        )
                    )
                answered.add((view["id"], suggestion["name"]))
            try:
                if names:
                    client.perform(
                        NAME_FABRICS, NAME_FABRICS.parse({"address": each["address"], "names": names})
                    )
            except LlmgwError as error:
                say(error)


def _ask(address: str, suggestion: View) -> str | None:
    from llmgw.proto.names import FABRIC_NAME

    say(one_line(f"{address}: {suggestion['description']}"))
    while True:
        prompt = "Name this fabric (nodes that share one can share a replica; - for none)"
        name = str(typer.prompt(prompt, default=suggestion["name"], err=True)).strip()
        if name == "-" or re.fullmatch(FABRIC_NAME, name):
            return None if name == "-" else name
        say("Use up to 63 letters, digits, dots, dashes and underscores.")


def _conclude(started: list[View], views: list[View], as_json: bool) -> None:
    results = [
        each
        | {
            "node": view["node"],
            "ok": view["state"] == "done",
            "detail": view["step"],
            "notes": view["notes"],
        }
        for each, view in zip(started, views, strict=True)
    ]
    if as_json:
        show_json(results)
    elif len(results) > 1:
        rows = ([r["address"], r["node"], "ok" if r["ok"] else "FAIL", r["detail"]] for r in results)
        show_table(["ADDRESS", "NODE", "RESULT", "DETAIL"], rows)
    elif results[0]["ok"]:
        show(results[0]["detail"])
    if len(results) == 1:
        refuse_failed(views)
    elif failed := sum(not result["ok"] for result in results):
        raise Refused(f"{failed} of {len(results)} machines failed; mend them and run the same command again")
