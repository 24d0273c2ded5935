"""The routes of the actions, made from their declarations."""

import re
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Query
from pydantic import BaseModel
from starlette.responses import JSONResponse

from llmgw.api.backend import TheCluster
from llmgw.api.roles import TheCaller, needs
from llmgw.control.actions.catalog import perform
from llmgw.control.actions.invocation import Invocation
from llmgw.proto.actions.action import Action, Answer
from llmgw.proto.actions.catalog import ACTIONS
from llmgw.proto.actions.inputs import checked

_Explain = Annotated[bool, Query(description="Answer as a dry run does: with words, and this as `result`.")]


def add_routes(router: APIRouter, action: Action[Any, Any]) -> None:
    for dry in (False, True) if action.has_dry_run else (False,):
        _add_route(router, action, dry=dry, for_one=False)
        if action.per_node:
            _add_route(router, action, dry=dry, for_one=True)


def _add_route(router: APIRouter, action: Action[Any, Any], *, dry: bool, for_one: bool) -> None:
    """`for_one` makes the route of a `per_node` action that has one node in its path, and gives one result."""
    path = action.path.replace("/nodes/", "/nodes/{id}/") if for_one else action.path
    in_path = re.findall(r"\{(\w+)", path)

    async def endpoint(
        cluster: TheCluster,
        caller: TheCaller,
        explain: bool = dry,
        body: BaseModel | None = None,
        **parts: str | None,
    ) -> JSONResponse:
        request = body
        if in_path or body is None:
            given = {name: getattr(body, name) for name in body.model_fields_set} if body else {}
            request = checked(action.request, given | ({"nodes": [parts["id"]]} if for_one else parts))
        answer = await perform(action, Invocation(cluster, caller, dry), request)
        # By the declared type, so that no field of a subclass is shown.
        content = action.answer(**dict(answer)).model_dump(mode="json")
        if for_one:
            (content["result"],) = content["result"]
        return JSONResponse(content if explain else content["result"])

    wanted: dict[str, tuple[Any, Any]] = {
        "cluster": (TheCluster, Parameter.empty),
        "caller": (TheCaller, Parameter.empty),
    }
    wanted |= dict.fromkeys(in_path, (str, Parameter.empty))
    wanted |= _body(action, action.body if in_path else action.request)
    if not dry:
        wanted["explain"] = (_Explain, False)
    endpoint.__signature__ = Signature(  # type: ignore[attr-defined]
        [
            Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)
            for name, (annotation, default) in wanted.items()
        ]
    )
    name = f"{action.name}_several" if action.per_node and not for_one else action.name
    result = get_args(action.result)[0] if for_one else action.result
    router.add_api_route(
        f"/dry-run{path}" if dry else path,
        endpoint,
        methods=[action.method],
        name=f"try_{name}" if dry else name,
        description=f"{'Dry run: ' if dry else ''}{action.summary}\n\n{action.about}",
        response_model=Answer if dry else result,
        responses={status: {"description": meaning} for status, meaning in action.errors.items()},
        tags=["dry runs" if dry else path.split("/")[1]],
        dependencies=needs(action.role),
    )


def _body(action: Action[Any, Any], model: type[BaseModel] | None) -> dict[str, tuple[Any, Any]]:
    """The parameters for the fields that are not in the path, if there are any."""
    if model is None or not model.model_fields:
        return {}
    if action.method == "DELETE":
        return {name: (field.annotation, field.default) for name, field in model.model_fields.items()}
    if any(field.is_required() for field in model.model_fields.values()):
        return {"body": (model, Parameter.empty)}
    return {"body": (model | None, None)}


router = APIRouter()
for declared in ACTIONS:
    add_routes(router, declared)
