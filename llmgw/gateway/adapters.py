"""Which replicas can answer a request for a LoRA adapter."""

from llmgw.gateway.apis import Api
from llmgw.gateway.backends import Backend
from llmgw.gateway.table import Model, Table
from llmgw.relay.errors import ApiError


def applies_adapter(table: Table, backend: Backend, adapter: str, api: Api) -> bool:
    return adapter in backend.adapters and not _ignores_adapters(table, backend, api)


def _ignores_adapters(table: Table, backend: Backend, api: Api) -> bool:
    return api.path in table.dialect(backend.engine).ignores_adapters_on


def check_adapter(table: Table, model: Model, api: Api) -> None:
    """Refuses a request that every replica would answer without its adapter."""
    if model.backends and all(_ignores_adapters(table, backend, api) for backend in model.backends):
        message = (
            f"{model.adapter!r} is a LoRA adapter, which its engine does not apply on /v1{api.path.decode()}; "
            "use /v1/chat/completions"
        )
        raise ApiError(400, "invalid_request", message, param="model")
