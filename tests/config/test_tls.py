import pytest

from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.util.errors import BadInput


def read(text):
    return yamlfile.parse(text.encode(), ServerConfig, name="server.yaml")


@pytest.mark.parametrize(
    ("written", "meant"),
    [("off", "off"), ("'off'", "off"), ("OFF", "off"), ("false", "off"), ("Cluster", "cluster")],
)
def test_tls_is_a_word_that_survives_being_written_again(written, meant):
    config = read(f"gateway: {{tls: {written}}}\nadmin_tls: {written}")
    assert (config.gateway.tls, config.admin_tls) == (meant, meant)
    assert read(yamlfile.dump(config)) == config


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("gateway: {tls: on}", "write cluster, off, or"),
        ("admin_tls: [a, b]", "write cluster, off, or"),
        ("gateway: {tls: {certificate: a.pem}}", "`key` is missing from gateway.tls"),
        ("gateway: {tls: {cert: a.pem, key: a.key}}", "certificate"),
        ("gateway: {hosts: [Server.llmgw.internal.]}", "the cluster's own processes"),
        ("gateway: {hosts: ['*.example.org']}", "not a host name"),
        ("admin_listen: 0.0.0.0:9090", "admin_tls: cluster"),
        ("admin_listen: 0.0.0.0:9090\nadmin_tls: off", "admin_remote: true"),
    ],
)
def test_anything_else_is_refused_with_the_fix(text, words):
    with pytest.raises(BadInput, match=words) as refusal:
        read(text)
    assert "not a mapping" not in str(refusal.value)


def test_only_a_listener_off_loopback_must_state_it():
    read("listen: localhost:8080").check_gateway_tls()
    read("admin_listen: 0.0.0.0:9090\nadmin_tls: cluster").check_admin_tls()
    for text in ("", "listen: '[::]:8080'", "gateway: {tls: null}", "gateway:\n  tls:"):
        with pytest.raises(BadInput, match=r"must state `gateway\.tls`"):
            read(text).check_gateway_tls()
    with pytest.raises(BadInput, match="must state `admin_tls`"):
        read("admin_listen: 0.0.0.0:9090\nadmin_remote: true").check_admin_tls()
