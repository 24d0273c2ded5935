"""The `llmgw` command. Every command's module is loaded on each run, so each imports its work lazily."""

import io
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from llmgw import __version__
from llmgw.cli import console, ctl, daemons, doctor, node, plan, prefetch, server, up
from llmgw.cli.output import say
from llmgw.util.errors import LlmgwError

app = typer.Typer(
    help="One OpenAI-compatible endpoint over a room of GPU machines.",
    no_args_is_help=True,
    # Markup would swallow the brackets of `[user@]address`, and a pretty traceback can show secrets.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("up")(up.up)
app.command("prefetch")(prefetch.prefetch)
app.command("doctor")(doctor.doctor)
app.command("plan")(plan.plan)
app.command("console")(console.console)
app.add_typer(ctl.app, name="ctl")
app.add_typer(node.app, name="node")
app.add_typer(server.app, name="server")
app.add_typer(daemons.gateway_app, name="gateway")
app.add_typer(daemons.agent_app, name="agent")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"llmgw {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _leave(status: int, message: str = "") -> NoReturn:
    try:
        if message:
            say(f"llmgw: {message}")
        sys.stdout.flush()
    except OSError:
        # Python flushes once more as it exits, and would report the same failure with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def main() -> None:
    # No forked child uses its parent's channels, and gRPC's handlers for that can abort a child before its exec.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="llmgw")
        except SystemExit:
            sys.stdout.flush()
            raise
    except LlmgwError as error:
        _leave(error.exit_status, str(error))
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT)
    except BrokenPipeError:
        _leave(1)
    except OSError as error:
        from llmgw.util.files import explain

        _leave(1, str(explain(error)))
