"""The engines' builds."""

from typing import Annotated

import typer

from llmgw.cli.follow import wait_for
from llmgw.cli.output import one_line, say, show, show_json
from llmgw.cli.session import Session, command
from llmgw.util.errors import Refused


@command(dry_run=True, follows=True)
def engine_build(
    session: Session,
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", help="Names, or a host list.")],
    engine: Annotated[str, typer.Argument(metavar="ENGINE", help="llamacpp, vllm or sglang.")],
    build: Annotated[
        str,
        typer.Argument(
            metavar="BUILD",
            help="auto or none; for vllm also cu13 or cu129; for llamacpp also cuda130, cuda129 or cpu.",
        ),
    ],
) -> None:
    """Choose which build of an engine nodes have. It also tries a failed install again."""
    from llmgw.proto.actions.nodes import CHOOSE_BUILD
    from llmgw.proto.views import EngineView

    request = CHOOSE_BUILD.parse({"nodes": nodes, "engine": engine, "build": build}, as_flags=True)
    answer = session.send(CHOOSE_BUILD, request)
    if session.dry_run:
        session.report(CHOOSE_BUILD, answer)
        return
    for warning in answer.warnings:
        say(one_line(warning))
    wait_for(session.client, answer.operations, plain=session.plain, no_wait=session.no_wait)
    chosen = list(answer.result)
    if answer.operations:
        now = {node["id"]: node["engines"].get(chosen[0].engine) for node in session.client.get("/nodes")}
        views = {id: EngineView.model_validate(view) for id, view in now.items() if view}
        chosen = [each.model_copy(update={"view": views.get(each.node)}) for each in chosen]
    if session.as_json:
        show_json(session.json_of(CHOOSE_BUILD, answer.model_copy(update={"result": chosen})))
    unusable = []
    for each in chosen:
        view = each.view
        words = f"{each.engine} on {each.node} is {view.state if view else 'not wanted'}"
        if view and view.detail:
            words += f": {view.detail}"
        if view and view.version:
            words += f" ({view.version} {view.build or 'build'} is in use)"
        if view and view.state == "unsupported" and view.choice not in ("auto", "none"):
            unusable.append(one_line(f"the choice is stored, but {words}"))
        elif not session.as_json:
            show(one_line(words))
    if unusable:
        raise Refused("\n".join(unusable))
