"""The models that a key may use, in OpenAI's shape and in Anthropic's."""

from datetime import UTC, datetime
from urllib.parse import parse_qsl

from llmgw.gateway.table import Key, Model, Table
from llmgw.relay.errors import ApiError
from llmgw.util.errors import did_you_mean


def allowed(table: Table, key: Key) -> dict[str, Model]:
    return {name: model for name, model in table.models.items() if table.allows(key, model)}


async def find_model(table: Table, key: Key, name: str) -> Model:
    """A model that was applied a moment ago may still be on its way."""
    if model := await table.find_fresh(lambda: table.models.get(name)):
        return model
    name = name[:200]
    hint = did_you_mean(name, allowed(table, key))
    message = f"there is no model {name!r}{hint}; GET /v1/models lists them"
    raise ApiError(404, "model_not_found", message, param="model")


def not_allowed(name: str) -> ApiError:
    message = f"this key may not use model {name!r}; GET /v1/models lists those that it may"
    return ApiError(403, "model_not_allowed", message, param="model")


def describe(name: str, model: Model, anthropic: bool) -> dict[str, object]:
    created = model.route.created
    known = {"task": model.route.task, "max_model_len": model.route.context}
    if not anthropic:
        return {"id": name, "object": "model", "created": created, "owned_by": "llmgw", **known}
    at = datetime.fromtimestamp(created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    known["max_input_tokens"] = model.route.context
    return {
        "id": name,
        "type": "model",
        "display_name": name,
        "created_at": at,
        "lifecycle": "active",
        **known,
    }


def listing(models: dict[str, Model], anthropic: bool, query: str) -> dict[str, object]:
    if not anthropic:
        return {"object": "list", "data": [describe(*each, False) for each in models.items()]}
    asked, names = dict(parse_qsl(query)), list(models)
    limit = asked.get("limit", "1000")
    if not (limit.isascii() and limit.isdigit() and len(limit) < 5 and int(limit) > 0):
        raise ApiError(400, "invalid_request", "`limit` must be a number from 1 to 9999", param="limit")
    if (before := asked.get("before_id")) in models:
        names = names[: names.index(before)]
        page = names[-int(limit) :]
    else:
        if (after := asked.get("after_id")) in models:
            names = names[names.index(after) + 1 :]
        page = names[: int(limit)]
    return {
        "data": [describe(name, models[name], True) for name in page],
        "has_more": len(page) < len(names),
        "first_id": page[0] if page else None,
        "last_id": page[-1] if page else None,
    }
