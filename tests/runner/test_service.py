import http.client
import json
import ssl
import time

import pytest

from llmgw.agent import revocations
from llmgw.proto.agent_api import Revocations
from llmgw.proto.runner import HEALTH_PATH, LOG_PATH, METRICS_PATH, RETRY_HEADER, STATUS_PATH, LogChunk
from llmgw.security.authority import Authority
from llmgw.security.keys import Holder
from tests.runner.harness import CHAT, Site
from tests.support.fake_engine import recorded
from tests.support.pki import credentials_for
from tests.support.waiting import until


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as site:
        yield site.ready()


def test_gateways_and_servers_are_relayed_again_and_again_on_one_connection(runner):
    for credentials in (runner.site.gateway, runner.site.server):
        connection = runner.connect(credentials)
        for _ in range(10):
            assert runner.ask(body={"stream": True}, over=connection).read().endswith(b"[DONE]\n\n")
            assert json.load(runner.ask("/v1/completions", {}, over=connection))["choices"][0]["text"]


def test_a_nodes_certificate_and_a_renewal_certificate_reach_nothing(runner):
    renewal = runner.site.credentials("gateway", "renewing")
    renewal.certificate.write_bytes(renewal.renewal.read_bytes())
    before = recorded(runner.folder)
    for credentials in (runner.site.node, renewal):
        for path, body in ((CHAT, {}), (STATUS_PATH, None), (LOG_PATH, None)):
            assert runner.ask(path, body, credentials=credentials).status == 403
    assert recorded(runner.folder) == before


def test_another_clusters_gateway_is_not_answered(runner, tmp_path):
    stranger = credentials_for(Authority(tmp_path / "ca"), tmp_path / "pki", "gateway", "gateway")
    stranger.authority.write_bytes(runner.site.gateway.authority.read_bytes())
    with pytest.raises(OSError, match=r"SSL|closed|reset|pipe|EOF"):
        runner.ask(STATUS_PATH, credentials=stranger)


def test_a_certificate_that_expires_stops_working_on_its_open_connection(runner):
    brief = runner.site.credentials("gateway", "brief", life=3)
    connection = runner.connect(brief)
    assert json.load(runner.ask(STATUS_PATH, over=connection))["state"] == "ready"
    expiry = Holder.of(brief.certificate.read_bytes()).not_after
    until(lambda: time.time() > expiry)
    assert json.load(runner.ask(body={}, over=connection))["error"]["code"] == "certificate_expired"


def test_a_revoked_gateway_is_refused_on_its_open_connection_and_by_later_runners(runner):
    stolen, file = runner.site.credentials("gateway", "stolen"), runner.site.node.revocations
    connection = runner.connect(stolen)

    def code(asked=runner, **how):
        return json.load(asked.ask(body={}, **how)).get("error", {}).get("code")

    assert code(over=connection) is None
    revocations.keep(
        file, Revocations(gateways=[Holder.of(stolen.certificate.read_bytes()).fingerprint], mark=1)
    )
    until(lambda: code(over=connection) == "certificate_revoked")
    # A restored store that waits has forgotten it.
    revocations.keep(file, Revocations())
    later = runner.site.ready("r-later")
    assert [code(later, credentials=stolen), code(later)] == ["certificate_revoked", None]


def test_a_renewed_certificate_is_served_without_a_restart_and_callers_are_still_checked(runner):
    renewed = runner.site.credentials("node", "n1")
    connection = runner.connect()
    assert connection.sock.getpeercert(True) == ssl.PEM_cert_to_DER_cert(renewed.certificate.read_text())
    assert runner.ask(body={}, over=connection).status == 200
    assert runner.ask(body={}, credentials=renewed).status == 403


def test_a_request_for_another_replica_is_sent_elsewhere(runner):
    for path, body in ((CHAT, {}), (STATUS_PATH, None)):
        response = runner.ask(path, body, replica="r2")
        assert (response.status, response.getheader(RETRY_HEADER)) == (503, "1")


@pytest.mark.parametrize("path", ["/slots", "/v1/../pause", "/v1/%2e%2e/pause", "/v1/load_lora_adapter"])
def test_only_inference_routes_reach_the_engine(runner, path):
    assert runner.ask(path, {}).status == 404
    assert all(request["path"] != path for request in recorded(runner.folder))


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_responses_and_messages_reach_the_engine(runner, path):
    assert runner.ask(path, {}).status == 200
    assert recorded(runner.folder)[-1]["path"] == path


def test_a_health_probe_gets_the_engines_own_answer(runner):
    (runner.folder / "loading").touch()
    try:
        assert runner.ask(HEALTH_PATH).status == 503
    finally:
        (runner.folder / "loading").unlink()
    assert runner.ask(HEALTH_PATH).status == 200


def test_a_gateway_gets_the_engines_metrics(runner):
    assert b"steps_total" in runner.ask(METRICS_PATH).read()


def test_an_engines_own_503_is_not_marked_safe_to_retry(runner):
    response = runner.ask(body={"fake": {"status": 503, "text": "busy", "headers": {RETRY_HEADER: "1"}}})
    assert (response.status, response.getheader(RETRY_HEADER), response.read()) == (503, None, b"busy")


def test_only_a_server_reads_the_log(runner):
    server = runner.site.server
    assert runner.ask(LOG_PATH).status == 403
    chunk = LogChunk.model_validate_json(runner.ask(LOG_PATH, credentials=server).read())
    assert chunk.text == "fake engine: starting\n"
    assert json.load(runner.ask(f"{LOG_PATH}?offset=13", credentials=server))["text"] == "starting\n"
    assert runner.ask(f"{LOG_PATH}?offset=-1", credentials=server).status == 400


def test_a_stream_that_the_engine_drops_is_not_given_an_end(runner):
    with pytest.raises(http.client.IncompleteRead) as caught:
        runner.ask(body={"stream": True, "fake": {"then": "drop"}}).read()
    assert b"t0" in caught.value.partial
