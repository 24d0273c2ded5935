"""The admin listener's application."""

from fastapi import Depends, FastAPI
from fastapi.routing import iter_route_contexts

from llmgw import __version__
from llmgw.api import (
    accounts,
    actions,
    authority,
    browser,
    budgets,
    cache,
    dashboard,
    debug,
    desired,
    errors,
    events,
    facility,
    groups,
    keys,
    models,
    monitoring,
    nodes,
    openapi,
    operations,
    request_log,
    restore,
    roles,
    rolls,
    slurm,
    sso,
    status,
    temporal_ui,
    upgrades,
    usage,
)
from llmgw.api.access import Access
from llmgw.api.backend import Backend

PREFIX = "/api/v1"


def create_app(backend: Backend) -> FastAPI:
    return attach(with_routes(), backend)


def attach(app: FastAPI, backend: Backend) -> FastAPI:
    app.state.backend = backend
    app.add_middleware(Access, cluster=backend.cluster)
    return app


def with_routes() -> FastAPI:
    """All that is the same for every cluster."""
    app = FastAPI(
        title="llmgw admin API",
        version=__version__,
        # `openapi.router` serves the document. FastAPI's pages for it load their scripts from the internet.
        openapi_url=None,
        dependencies=[Depends(roles.enforce)],
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (
        status.router,
        nodes.router,
        upgrades.router,
        rolls.router,
        cache.router,
        facility.router,
        models.router,
        desired.router,
        operations.router,
        keys.router,
        groups.router,
        slurm.router,
        accounts.router,
        usage.router,
        budgets.router,
        request_log.router,
        events.router,
        actions.router,
        restore.router,
        authority.router,
        openapi.router,
    ):
        app.include_router(router, prefix=PREFIX)
    app.include_router(monitoring.router)
    app.include_router(browser.router)
    app.include_router(sso.router)
    app.include_router(dashboard.router)
    app.include_router(temporal_ui.router)
    app.include_router(debug.router)
    app.state.roles = {
        id(each.original_route): roles.role_of(each) for each in iter_route_contexts(app.routes)
    }
    for kind in errors.HANDLED:
        app.add_exception_handler(kind, errors.handle)
    return app
