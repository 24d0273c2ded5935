"""TLS and CORS."""

import ssl

import httpx
import pytest

from llmgw.config.gateway import GatewayTls
from llmgw.gateway.certificate import Certificate
from llmgw.util.errors import BadInput
from tests.gateway.harness import KEY, endpoint, localhost_certificate, route
from tests.support.waiting import until

PAGE = "https://app.example.org"


def test_tls_follows_a_renewal_and_cors_admits_only_the_listed_pages(own_gateway, engine, tmp_path):
    key, certificate = localhost_certificate(tmp_path)
    gateway = own_gateway

    def trust():
        gateway.http.close()
        gateway.http = httpx.Client(
            base_url=f"https://localhost:{gateway.port}",
            headers={"x-api-key": KEY},
            verify=ssl.create_default_context(cafile=certificate),
            trust_env=False,
            timeout=30,
        )

    trust()
    gateway.agent_api.start()
    tls = {"certificate": str(certificate), "key": str(key)}
    gateway.start(settings={"tls": tls, "cors_origins": [PAGE], "max_body": "1MiB"})
    gateway.serve(route("chat", endpoint(engine)))
    assert gateway.post(stream=True, tokens=50, pad=100_000).text.endswith("[DONE]\n\n")
    localhost_certificate(tmp_path)
    trust()
    until(gateway.health, "the renewed certificate")

    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key, x-new"}
    allowed = gateway.http.options("/v1/messages", headers={"origin": PAGE, **asking})
    assert (allowed.status_code, allowed.headers["access-control-allow-headers"]) == (204, "x-api-key, x-new")
    assert gateway.http.options("/v1/messages", headers={"origin": "null", **asking}).status_code == 403
    for origin, seen in ((PAGE, PAGE), (PAGE + ".example.net", None)):
        gateway.http.headers["origin"] = origin
        answers = [gateway.post(stream=True), gateway.post("nothing"), gateway.post(pad="x" * 2**20)]
        assert [answer.status_code for answer in answers] == [200, 404, 413]
        assert {answer.headers.get("access-control-allow-origin") for answer in answers} == {seen}


def test_a_certificate_that_cannot_be_used_is_refused_with_the_cause(tmp_path):
    key, certificate = localhost_certificate(tmp_path)
    for files, words in (((key, key), "not PEM"), ((certificate, tmp_path / "none"), "No such file")):
        with pytest.raises(BadInput, match=rf"{words}.*gateway\.tls"):
            Certificate(GatewayTls(certificate=files[0], key=files[1]))
