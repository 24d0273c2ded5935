"""Names and addresses here are only text in headers: every request stays in this process."""

import asyncio
from dataclasses import replace

from starlette.requests import Request

from llmgw.api.origins import client_address
from llmgw.config.server import ServerConfig
from llmgw.control.access import sign_in
from tests.support.admin import ROOT, URL, Listener


async def test_only_the_servers_own_names_and_addresses_are_answered(state):
    config = state.config.model_copy(update={"admin_hosts": ["Fleet.example"]})
    listener = Listener(replace(state, config=config))
    for host in ("localhost:19090", "127.0.0.1", "[::1]:9090", "fleet.example", "FLEET.example.:443"):
        assert (await listener.api().get("/me", headers={"Host": host})).status_code == 200, host
    for host in (
        "other.example",
        "localhost.other.example",
        "127.0.0.1.example",
        "a@localhost",
        "localhost/x",
        "",
    ):
        for path in ("/api/v1/me", "/admin/sign-in", "/admin", "/"):
            answer = await listener.api().get(URL + path, headers={"Host": host})
            assert (answer.status_code, "admin_hosts" in answer.text) == (400, True), (host, path)
    assert (await listener.visitor().get("/metrics", headers={"Host": "other.example"})).status_code == 200


def test_only_a_trusted_proxy_says_who_the_client_is():
    config = ServerConfig(admin_proxies=["127.0.0.1", "127.0.9.0/24"])
    for peer, forwarded, counted in (
        ("127.0.0.2", "127.0.0.3", "127.0.0.2"),
        ("127.0.0.1", "127.0.0.4, 127.0.0.3, 127.0.9.1", "127.0.0.3"),
        ("::ffff:127.0.0.1", "2001:db8::1:2", "2001:db8::/64"),
        ("127.0.0.1", "<nonsense>", "127.0.0.1"),
    ):
        scope = {"type": "http", "client": (peer, 1), "headers": [(b"x-forwarded-for", forwarded.encode())]}
        assert client_address(Request(scope), config) == counted


async def test_pages_answers_and_refusals_carry_the_security_headers(state):
    listener = Listener(state)
    for path in ("/admin/sign-in", "/admin", "/api/v1/nodes", "/health"):
        headers = (await listener.visitor().get(path)).headers
        assert headers["content-security-policy"].startswith("default-src 'none'")
        assert "frame-ancestors 'none'" in headers["content-security-policy"]
        assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")
    link = await state.store.write(sign_in.new_link, ROOT)
    answer = await listener.visitor().get(link.path, headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in answer.headers["set-cookie"]


async def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_length(state):
    async def chunks(count):
        for _ in range(count):
            yield b" " * 2**16

    listener = Listener(state)
    browser = await listener.browser()
    del browser.headers["X-CSRF-Token"]
    for answer in (
        await listener.api().post("/apply", content=b" " * (4 * 2**20 + 1)),
        await listener.api().post("/apply", content=chunks(65)),
        await browser.post("/admin/sign-out", content=chunks(65)),
        await listener.visitor().post("/admin/sign-in", content=chunks(1)),
    ):
        assert (answer.status_code, "larger than" in answer.text) == (413, True)


async def test_temporals_ui_gets_its_own_cookie_and_none_of_llmgws_credentials(state, tmp_path_factory):
    heads = []

    async def ui(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).lower())
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    listener = Listener(state)
    socket = listener.app.state.backend.temporal_ui_socket = str(tmp_path_factory.mktemp("ui") / "s")
    browser = await listener.browser()
    browser.cookies["_csrf"] = "theirs"
    async with await asyncio.start_unix_server(ui, socket):
        assert (await browser.post("/temporal/api/x", headers={"Origin": URL})).status_code == 204
        assert (await listener.api().get(f"{URL}/temporal/")).status_code == 204
    assert b"cookie: _csrf=theirs\r\n" in heads[0]
    assert not any(b"llmgw_" in head or b"bearer" in head for head in heads)
