"""The admin listener's application in this process, with an account for each role."""

import copy
import gc
import re
from functools import cache
from typing import get_args

import httpx
from starlette.datastructures import State

from llmgw.api.app import attach, with_routes
from llmgw.api.backend import Backend
from llmgw.api.cookies import csrf_token
from llmgw.control.access import accounts, personal_tokens, sign_in
from llmgw.proto.accounts import TOKEN_HOLDER, Caller, NewAccount, Role, TokenRequest

URL = "http://127.0.0.1:9090"
ROOT = Caller(TOKEN_HOLDER, "admin")
LOGINS = dict(zip(get_args(Role), ("ada", "otto", "vera", "uma"), strict=True))
"""By role."""


@cache
def _routes():
    app = with_routes()
    # As the server does. Otherwise each collection walks every route and every imported module.
    gc.collect()
    gc.freeze()
    return app


def app_for(cluster):
    """Building the routes costs more than most tests do, so all applications share them."""
    app = copy.copy(_routes())
    app.state, app.user_middleware = State({"roles": app.state.roles}), []
    return attach(app, Backend(cluster, str(cluster.config.state_dir / "no-ui.sock")))


class Listener:
    def __init__(self, cluster):
        self.cluster = cluster
        self.app = app_for(cluster)
        self.tokens = {TOKEN_HOLDER: cluster.config.admin_token_file.read_text().strip()}

    def with_accounts(self):
        with self.cluster.store.writing() as db:
            for role, login in LOGINS.items():
                accounts.add(db, TOKEN_HOLDER, NewAccount(login=login, role=role))
                request = TokenRequest(name="tests", account=login)
                self.tokens[login] = personal_tokens.create(db, ROOT, request).token
        return self

    def visitor(self, address="127.0.0.1", **options):
        """`address` is only what the application is told; nothing is sent over a network."""
        transport = httpx.ASGITransport(self.app, client=(address, 1))
        return httpx.AsyncClient(transport=transport, base_url=URL, trust_env=False, **options)

    def api(self, login=TOKEN_HOLDER, token=None):
        """Paths are relative to /api/v1."""
        client = self.visitor(headers={"Authorization": f"Bearer {token or self.tokens[login]}"})
        client.base_url = f"{URL}/api/v1"
        return client

    async def browser(self, login=TOKEN_HOLDER):
        """Signed in with a link. It sends its CSRF token with every request."""
        client = self.visitor()
        await client.get((await self.cluster.store.write(sign_in.new_link, ROOT, login)).path)
        (session,) = client.cookies.values()
        client.headers["X-CSRF-Token"] = csrf_token(session)
        return client


def csrf_in(page):
    return re.search(r'name="csrf" value="(\w+)"', page.text)[1]
