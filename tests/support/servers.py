"""Several servers on one store and one Temporal, added with the commands that an operator uses."""

import json
from contextlib import ExitStack
from pathlib import Path

from tests.support.cluster import Cluster, free_port


class Servers:
    """`each` holds a `Cluster` for each server, none of them started. Any of them can carry nodes and a gateway.

    `store` is `Postgres.database()`, and `temporal` the `settings` of a `Temporal` or a `Front`. The first
    server uses `cache`; with `own_caches`, the others start with empty ones.
    """

    def __init__(
        self, folder, cache, store, temporal, *, count=2, own_caches=False, host="127.0.0.1", **settings
    ):
        folder, addresses = Path(folder), [f"{host}:{free_port()}" for _ in range(count)]
        self.each = []
        for number, agent_api in enumerate(addresses):
            own = settings | {"agent_listen": agent_api, "store": store}
            own |= {} if number else {"temporal": temporal}
            its_cache = folder / f"cache{number}" if number and own_caches else cache
            self.each.append(Cluster(folder / f"server{number}", its_cache, **own))
        first, *others = self.each
        first.run("server", "init", "--no-systemd")
        for number, other in enumerate(others, 1):
            first.run("server", "invite", invitation := folder / f"invitation{number}")
            other.run("server", "join", invitation, "--no-systemd")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ExitStack() as stack:
            for server in self.each:
                stack.callback(server.close)

    def states(self):
        """`up` or `down`, by the agent API's address."""
        listed = json.loads(self.each[0].run("server", "list", "--json").stdout)
        return {server["address"]: server["state"] for server in listed}
