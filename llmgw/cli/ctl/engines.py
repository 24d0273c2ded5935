"""The engines' builds."""

from typing import Annotated

import typer

from llmgw.cli.client import connect, segment
from llmgw.cli.config import AdminOption, ConfigOption, JsonOption, NoWaitOption, PlainOption, TokenFileOption
from llmgw.cli.ctl.maintenance import NodeArgument
from llmgw.cli.follow import wait_for
from llmgw.cli.output import one_line, say, show, show_json
from llmgw.util.errors import Refused


def engine_build(
    node: NodeArgument,
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="llamacpp, vllm or sglang.")],
    build: Annotated[
        str,
        typer.Argument(
            metavar="BUILD",
            help="auto or none; for vllm also cu13 or cu129; for llamacpp also cuda130, cuda129 or cpu.",
        ),
    ],
    as_json: JsonOption = False,
    plain: PlainOption = False,
    no_wait: NoWaitOption = False,
    config: ConfigOption = None,
    admin: AdminOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Choose which build of an engine a node has. It also tries a failed install again."""
    client = connect(config, admin, token_file)
    chosen = client.post(f"/nodes/{segment(node)}/engine-build", {"engine": engine, "build": build})
    if chosen["operation"]:
        if not chosen["connected"]:
            say(f"{node} is not connected; it gets the build when it next connects.")
        wait_for(client, [chosen["operation"]], plain=plain, no_wait=no_wait or not chosen["connected"])
        for each in client.get("/nodes"):
            if each["id"] == node:
                chosen["view"] = each["engines"].get(chosen["engine"])
    view = chosen["view"] or {"state": "not wanted", "detail": "", "version": None, "choice": "auto"}
    words = f"{chosen['engine']} on {node} is {view['state']}"
    words += f": {view['detail']}" if view["detail"] else ""
    words += f" ({view['version']} {view['build'] or 'build'} is in use)" if view["version"] else ""
    if as_json:
        show_json(chosen)
    if view["state"] == "unsupported" and view["choice"] not in ("auto", "none"):
        raise Refused(f"the choice is stored, but {words}")
    if not as_json:
        show(one_line(words))
