"""Every GET route of the admin listener."""

from fastapi.routing import iter_route_contexts

from benchmarks.costs import cases
from llmgw.api.app import with_routes
from tests.support.admin import Listener

LEFT_OUT = ("/temporal", "/debug", "/admin/static", "/admin/sign-in/", "/admin/logs")
"""These ask Temporal, a node or the issuer, profile the process, or send a file."""
SUBJECTS = {
    "model": "m0",
    "name": "m0",
    "login": "u1",
    "account": "u1",
    "domain": "rack:r1",
    "nodes": "n0010",
    "node": "n0010",
    "engine": "vllm",
    "build": "none",
}
"""Pages take their subjects from the query."""
OWN_SUBJECTS = {
    "/admin/operation": {"id": "model/m0"},
    "/admin/cancel": {"id": "model/m0"},
    "/admin/edit-group": {"name": "all"},
    "/admin/remove-group": {"name": "all"},
    "/admin/edit-key": {"name": "key", "account": "u1"},
    "/admin/revoke-key": {"name": "key", "account": "u1"},
    "/admin/keys": {},
    "/admin/usage": {},
    "/admin/events": {},
    "/admin/requests": {},
}
AFTER = {
    "/admin/roll": "roll_nodes all",
    "/api/v1/roll": "roll_nodes all",
    "/api/v1/upgrade": "upgrade_nodes all",
}
"""The cases whose outcomes these show."""
HEADROOMS = {f"/api/v1/headroom {name}": steps for name, steps in cases.HEADROOMS.items()}


def paths():
    routes = iter_route_contexts(with_routes().routes)
    found = {route.path_format for route in routes if "GET" in (route.methods or ())}
    found.update(HEADROOMS)
    return sorted(path for path in found if not path.startswith(LEFT_OUT))


async def prepared(site, path):
    """Gives the request as a coroutine. It has been made once before, which compiles its templates and queries."""
    site.reset()
    if path in AFTER:
        await (await cases.prepared(site, AFTER[path]))
    for step in HEADROOMS.get(path, ()):
        await site.cluster.store.write(step, site)
    path = path.partition(" ")[0]
    listener = Listener(site.cluster)
    query = OWN_SUBJECTS.get(path, SUBJECTS) if path.startswith("/admin/") else {}
    url = path.format(model="m0", id="model/m0" if "operations" in path else "n0010")
    client = listener.visitor(headers={"Authorization": f"Bearer {listener.tokens['admin']}"})
    if path.startswith("/admin"):
        client = await listener.browser()

    async def get():
        # Scrapes share a reading for some seconds.
        listener.app.state.metrics = None
        answer = await client.get(url, params=query)
        # With no Temporal, the server counts as starting.
        assert answer.status_code < 400 or path == "/health", (path, answer.text)

    await get()
    return get()
