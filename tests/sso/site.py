"""One server's admin application and checks in this process, with the real provider as its issuer."""

import html
import re
from dataclasses import replace

import httpx

from llmgw.config.sso import SsoSettings
from llmgw.control.attention import checks
from llmgw.proto.groups import Group
from llmgw.security.tokens import digest
from llmgw.server.sso_checks import SsoChecks
from llmgw.store import accounts, groups, keys
from tests.support.admin import Listener
from tests.support.cluster import PLAIN_HTTP

PROXIED = "https://llm.example.org"
"""Only a Host header. Nothing is sent there."""
HOUR, DAY = 3600, 86400


class Site(Listener):
    def __init__(self, cluster, provider, **changes):
        """Several on one cluster are several servers, or one that was restarted with other settings."""
        sso = provider and SsoSettings(**provider.settings | changes)
        config = cluster.config.model_copy(update={"sso": sso, "admin_hosts": ["llm.example.org"]})
        super().__init__(replace(cluster, config=config, issuer_trouble=lambda: self.checks.trouble))
        if sso and sso.issuer.startswith("http:"):
            self.app.state.backend.sso.issuer._trust = PLAIN_HTTP["verify"]
        self.checks = SsoChecks(self.cluster, self.app.state.backend.sso)

    async def to_callback(self, browser, subject, next=""):
        """Gives the address to which the issuer sends the browser back."""
        answer = await browser.get("/admin/sign-in/sso", params={"next": next})
        assert answer.status_code == 303, error_in(answer)
        async with httpx.AsyncClient(**PLAIN_HTTP) as there:
            form = await there.get(answer.headers["location"], follow_redirects=True)
            answer = await there.post(form.url, data={"who": subject})
            return (await there.get(answer.headers["location"])).headers["location"]

    async def attempt(self, subject, next=""):
        browser = self.visitor()
        return browser, await browser.get(await self.to_callback(browser, subject, next))

    async def sign_in(self, subject):
        browser, answer = await self.attempt(subject)
        assert answer.status_code == 303, error_in(answer)
        return browser

    async def refusal(self, subject):
        browser, answer = await self.attempt(subject)
        assert not await is_signed_in(browser)
        return error_in(answer)

    async def post(self, path, **body):
        answer = await self.api().post(path, json=body)
        assert answer.is_success, answer.text
        return answer.json()

    async def add_group(self, name):
        await self.cluster.store.write(groups.put, Group(name=name))

    async def key_for(self, login):
        return (await self.post("/keys", name="app", account=login))["key"]

    def read(self, query, *arguments):
        with self.cluster.store.reading() as db:
            return query(db, *arguments)

    def account(self, login):
        return self.read(accounts.get, login)

    def logins(self):
        return [each.login for each in self.read(accounts.current)]

    def linux_users(self):
        return [each.login for each in self.read(accounts.unix_users) if not each.locked]

    def key_works(self, key):
        """As gateways are told."""
        (entry,) = [each for each in self.read(keys.valid) if each.sha256 == digest(key)]
        return entry.expires_at is None

    def problems(self):
        found = self.read(checks.listing, self.cluster)
        return {each.subject: each.view().what for each in found if each.kind.startswith("sso")}


def error_in(page):
    return html.unescape(re.search(r'role="alert">(.*?)</p>', page.text)[1])


async def is_signed_in(browser):
    return (await browser.get("/admin/password")).status_code == 200
