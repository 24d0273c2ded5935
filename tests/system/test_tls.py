"""`gateway.tls: cluster` and `admin_tls`, with the real commands and the official client."""

import json
import socket
import ssl
from urllib.parse import urlsplit

import grpc
import httpx
import openai
import pytest
from cryptography import x509

from llmgw.api.cookies import csrf_token
from llmgw.clients.channel import dial_blocking
from llmgw.proto import agent_api
from llmgw.proto.address import Address
from llmgw.security import listeners
from llmgw.security.credentials import Credentials
from llmgw.security.identity import SERVER_NAME
from tests.gateway.harness import HELLO, localhost_certificate
from tests.support.cluster import Cluster, free_port
from tests.support.fake_engine import serving_on_loopback
from tests.support.waiting import until


def shown(address, trust, name="localhost"):
    """The certificate of a listener, if it answers and is trusted under that name."""
    try:
        with (
            socket.create_connection(Address.parse(address), 30) as raw,
            trust.wrap_socket(raw, server_hostname=name) as sock,
        ):
            return x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))
    except OSError:
        return None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("tls")
    settings = {
        "gateway": {"tls": "cluster", "hosts": ["LLM.example.org"]},
        "admin_tls": "cluster",
        "admin_hosts": ["fleet.example.org", SERVER_NAME],
        "timings": {"certificate_life": "30s"},
    }
    with (
        Cluster(folder / "head", shared_cache, **settings) as cluster,
        serving_on_loopback(folder / "engine") as engine,
    ):
        cluster.admin_url = cluster.admin_url.replace("http:", "https:")
        cluster.spawn("server", "server", "run")
        until(
            lambda: (cluster.folder / "listeners" / "admin.pem").exists() and cluster.get("/ca"),
            "the server",
            300,
        )
        cluster.spawn("gateway", "gateway", "run")
        cluster.authority = folder / "ca.pem"
        cluster.authority.write_text(cluster.run("ctl", "ca").stdout)
        cluster.trust = ssl.create_default_context(cafile=cluster.authority)
        cluster.trust.verify_flags |= ssl.VERIFY_X509_STRICT
        cluster.apply({"name": "chat", "endpoints": [f"http://127.0.0.1:{engine.server_port}/v1"]})
        cluster.run(
            "server", "issue-gateway", "edge1", "--out", folder / "edge", "--host", "edge1.example.org"
        )
        file, cluster.edge = folder / "edge" / "server.yaml", f"127.0.0.1:{free_port()}"
        port = Address.parse(cluster.settings["listen"]).port
        file.write_text(file.read_text().replace(f"0.0.0.0:{port}", cluster.edge))
        cluster.spawn("edge", "gateway", "run", "--config", file)
        for address in (cluster.settings["listen"], cluster.edge):
            until(lambda address=address: shown(address, cluster.trust), "a gateway")
        yield cluster


def answer(cluster, address):
    http = openai.DefaultHttpxClient(verify=cluster.trust, trust_env=False)
    with openai.OpenAI(base_url=f"https://{address}/v1", api_key=cluster.key, http_client=http) as client:
        return client.chat.completions.create(model="chat", messages=HELLO).choices[0].message.content


def test_each_listener_has_its_own_names_and_speaks_no_plain_http(cluster):
    names = {"llm.example.org", "fleet.example.org", "edge1.example.org", "edge1", socket.gethostname()}
    names |= {"127.0.0.1", SERVER_NAME}
    for address, own in (
        (cluster.settings["listen"], {"llm.example.org", socket.gethostname()}),
        (cluster.settings["admin_listen"], {"fleet.example.org", socket.gethostname()}),
        (cluster.edge, {"edge1", "edge1.example.org"}),
    ):
        assert {name for name in names if shown(address, cluster.trust, name)} == own | {"127.0.0.1"}
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{address}/health", trust_env=False)
    assert answer(cluster, cluster.settings["listen"]) == answer(cluster, cluster.edge) == "t0 t1 t2 "


def test_ctl_on_another_machine_needs_the_authority(cluster, tmp_path):
    (tmp_path / "server.yaml").touch()
    elsewhere = {
        "LLMGW_CONFIG": str(tmp_path / "server.yaml"),
        "LLMGW_ADMIN": cluster.admin_url,
        "LLMGW_ADMIN_TOKEN": str(cluster.folder / "admin.token"),
    }
    assert "set LLMGW_CA" in cluster.run("ctl", "ca", env=elsewhere, status=1).stderr
    printed = cluster.run("ctl", "ca", "--json", env=elsewhere | {"LLMGW_CA": str(cluster.authority)}).stdout
    assert json.loads(printed) == {"certificate": cluster.authority.read_text()}
    assert "PRIVATE" not in printed


def test_the_dashboard_signs_in_with_a_secure_cookie_and_its_playground_answers(cluster):
    link = cluster.ctl("dashboard")["url"]
    assert urlsplit(link).scheme == "https"
    with httpx.Client(
        base_url=cluster.admin_url, verify=cluster.trust, trust_env=False, timeout=60
    ) as browser:
        browser.get(link, follow_redirects=True).raise_for_status()
        assert [cookie.secure for cookie in browser.cookies.jar if "session" in cookie.name] == [True]
        session = next(cookie.value for cookie in browser.cookies.jar if "session" in cookie.name)
        asked = {"model": "chat", "messages": json.dumps(HELLO), "csrf": csrf_token(session)}
        assert (
            '"t0 "'
            in browser.post("/admin/playground", data=asked, headers={"origin": cluster.admin_url}).text
        )


def test_a_listeners_certificate_is_nobody_in_the_cluster_and_renews_only_for_its_gateway(cluster, tmp_path):
    def renew(credentials, present):
        with dial_blocking(cluster.agent_api, credentials) as channel:
            try:
                return channel.unary_unary(agent_api.RENEW_LISTENER)(present, timeout=30)
            except grpc.RpcError as error:
                return error.code()

    edge, heads = (
        Credentials(cluster.folder.parent / "edge/gateway/pki"),
        cluster.folder / "listeners/gateway.pem",
    )
    own = (edge.folder / "listener.crt").read_bytes()
    before, after = (
        listeners.names_in(x509.load_pem_x509_certificate(pem)) for pem in (own, renew(edge, own))
    )
    assert before == after
    other = localhost_certificate(tmp_path)[1].read_bytes()
    for present in (heads.read_bytes(), other):
        assert renew(edge, present) == grpc.StatusCode.PERMISSION_DENIED
    assert renew(edge, b"") == grpc.StatusCode.INVALID_ARGUMENT

    listener, pem = Credentials(tmp_path), heads.read_bytes()
    listener.authority.write_bytes(cluster.authority.read_bytes())
    listener.key.write_bytes(pem)
    listener.certificate.write_bytes(pem[pem.index(b"-----BEGIN CERTIFICATE") :])
    assert renew(listener, pem) == grpc.StatusCode.UNAVAILABLE


def test_every_listener_renews_with_no_restart(cluster):
    addresses = (cluster.settings["listen"], cluster.settings["admin_listen"], cluster.edge)
    for address, first in [(address, shown(address, cluster.trust)) for address in addresses]:
        until(
            lambda address=address, first=first: shown(address, cluster.trust) not in (None, first), address
        )
    assert answer(cluster, cluster.edge) == "t0 t1 t2 "
