from pathlib import Path

import pytest

from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.config.services import split_password
from llmgw.util.errors import BadInput


def read(text):
    return yamlfile.parse(text.encode(), ServerConfig, name="server.yaml", folder=Path("/etc/llmgw"))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://u:sesame@db:5432/llmgw", "postgresql://u@db:5432/llmgw"),
        ("postgres://u:se:sa?me%40@db/llmgw?sslmode=verify-full", "postgresql://u@db/llmgw"),
        ("postgresql+psycopg://u:sesame@[::1]:5432,db2/llmgw", "postgresql://u@[::1]:5432,db2/llmgw"),
        ("postgresql:///llmgw?host=/run/postgresql&password=sesame", "postgresql:///llmgw"),
    ],
)
def test_the_stores_password_and_temporals_key_show_in_no_dump(url, shown):
    config = read(f"store: {url}\ntemporal: {{address: t, api_key: sesame}}")
    assert config.model_dump(mode="json")["store"] == shown
    assert "sesame" not in repr(config) + config.model_dump_json()


@pytest.mark.parametrize(
    ("url", "rest", "password"),
    [
        ("postgres://u:a:b?c%40@db/x?sslmode=require", "postgresql://u@db/x?sslmode=require", "a:b?c@"),
        ("postgresql:///x?password=a%26&host=/run&sslpassword=b", "postgresql:///x?host=/run", "a&"),
        ("postgresql://u@db:5432,db2/x", "postgresql://u@db:5432,db2/x", None),
    ],
)
def test_a_url_without_its_password_still_says_how_to_connect(url, rest, password):
    assert split_password(url) == (rest, password)


def test_the_advice_for_a_missing_space_is_not_hidden_like_a_key():
    with pytest.raises(BadInput, match="write `api_key: VALUE`, with a space after the colon"):
        read("temporal: {address: t, api_key:sesame}")


@pytest.mark.parametrize(
    "text",
    [
        "store: postgresql://u:open@sesame@db/llmgw",
        "store: postgresql://u:12/sesame@db/llmgw",
        "store: postgresql://u:sesame%@db/llmgw",
        "store: postgresql://u:open sesame@db/llmgw",
        "store: mysql://u:sesame@db/llmgw",
        "store: host=db password=sesame",
        "store: {url: 'postgresql://u:sesame@db/llmgw'}",
        "store:postgresql://u:sesame@db/llmgw",
        "temporal: {address: t, api_key: open sesame}",
        "temporal: {address: t, api_key: sesame, tls: false}",
        "temporal: {address: t, api-key: sesame}",
        "temporal: {address: 'https://u:sesame@t'}",
        "temporal: {address: t, tls: {cert: a.pem}}",
        "advertise: 0.0.0.0",
    ],
)
def test_a_slip_is_refused_without_the_secret(text):
    with pytest.raises(BadInput) as caught:
        read(text)
    assert "sesame" not in str(caught.value)


def test_a_key_turns_tls_on_and_its_files_lie_beside_the_settings():
    assert read("temporal: {address: t}").temporal.secured_by is None
    assert read("temporal: {address: t, api_key: k}").temporal.secured_by is not None
    assert read("temporal: {address: t, tls: yes}").temporal.secured_by is not None
    temporal = read("temporal: {address: t, tls: {ca: ca.pem}}").temporal
    assert (temporal.address, str(temporal.secured_by.ca)) == ("t:7233", "/etc/llmgw/ca.pem")


def test_links_to_temporal_follow_the_ui_setting():
    assert read("{}").temporal_link("drain/n1") == "/temporal/namespaces/default/workflows/drain%2Fn1"
    assert read("temporal: {address: t}").temporal_link() is None
    config = read("temporal: {address: t, namespace: prod, ui: 'https://ui.example/'}")
    assert config.temporal_link("facility") == "https://ui.example/namespaces/prod/workflows/facility"
