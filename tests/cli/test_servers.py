"""Moving to PostgreSQL, and adding servers and gateways. No server runs here."""

import json
import time
from contextlib import closing

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from llmgw.api.metrics import control
from llmgw.cli.config import load_config
from llmgw.cli.main import app
from llmgw.config import yamlfile
from llmgw.config.gateway import GatewaySettings
from llmgw.control import servers
from llmgw.control.attention import snapshot
from llmgw.security.authority import Authority
from llmgw.security.identity import Identity, Role
from llmgw.security.keys import Holder
from llmgw.server import growth, invitations
from llmgw.server.state import open_state
from llmgw.store import certificates, events, move, sign_ins
from llmgw.store.servers import leave
from llmgw.store.tables import metadata
from llmgw.util.errors import BadInput, NotFound, Refused
from llmgw.util.files import daemon_lock, write_atomic
from tests.monitoring import busy
from tests.support.pki import credentials_for
from tests.support.postgres import PASSWORD

pytestmark = pytest.mark.real

TEMPORAL = {"address": "127.0.0.1:1", "api_key": "sesame"}
HTTPS = {"tls": "cluster"}


class Machine:
    def __init__(self, folder, **settings):
        folder.mkdir()
        self.folder, self.file = folder, folder / "server.yaml"
        self.configure(**settings)

    def configure(self, **settings):
        self.file.write_text(
            yamlfile.dump({"state_dir": "state", "agent_listen": "127.0.0.1:7443", **settings})
        )

    def run(self, *words, typed=PASSWORD):
        command = ["server", *map(str, words), "--config", str(self.file)]
        return CliRunner().invoke(app, command, input=typed, catch_exceptions=False)

    def open(self):
        cluster = open_state(load_config(self.file))
        cluster.store.close()
        return cluster

    def rows(self):
        with closing(self.open().store) as store, store.reading() as db:
            return {
                name: sorted(map(repr, db.execute(select(table)))) for name, table in metadata.tables.items()
            }


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMGW_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def old(tmp_path):
    """A cluster on SQLite, with something of everything."""
    machine = Machine(tmp_path / "old", gateway=HTTPS)
    cluster = open_state(load_config(machine.file))
    with closing(cluster.store) as store, store.writing() as db:
        busy.fill(db, cluster)
    return machine


@pytest.fixture
def first(tmp_path, store_on_postgres):
    machine = Machine(tmp_path / "first", store=store_on_postgres, temporal=TEMPORAL, gateway=HTTPS)
    machine.open()
    return machine


@pytest.fixture
def store_on_postgres(postgres):
    with postgres.blank_store() as url:
        yield url


def test_a_moved_store_has_every_row_and_no_slip_brings_back_an_old_or_an_empty_one(
    old, postgres, monkeypatch
):
    monkeypatch.setattr(move, "BATCH", 2)
    before, url = old.rows(), postgres.database()
    assert all(before[name] for name in ("nodes", "replicas", "events", "operations", "certified_keys"))
    old.configure(store=url)
    with pytest.raises(Refused, match="`llmgw server move-store` moves it"):
        old.open()
    moved = json.loads(old.run("move-store", "--json").stdout)
    assert moved["rows"] == {name: len(rows) for name, rows in before.items()}
    assert old.rows() == before
    with closing(open_state(load_config(old.file)).store) as store, store.writing() as db:
        events.record(db, "test", "numbered after those that were moved")
    with pytest.raises(Refused, match="on PostgreSQL already"):
        old.run("move-store")
    old.configure()
    with pytest.raises(Refused, match=r"has no `store`; put it back"):
        old.open()
    old.configure(store=postgres.database())
    with pytest.raises(Refused, match="is empty, and this cluster's store was at"):
        old.open()


@pytest.mark.parametrize("mode", [0o644, 0o640])
def test_a_password_that_every_user_can_read_is_pointed_out(old, postgres, mode):
    old.file.chmod(mode)
    assert "chmod" not in old.run("init", "--no-systemd").stderr
    old.configure(store=postgres.database(), gateway=HTTPS)
    for command in (["move-store"], ["init", "--no-systemd"]):
        assert ("run `chmod 600` on it" in old.run(*command).stderr) == (mode == 0o644)


def test_a_move_that_is_refused_or_cut_short_loses_nothing_and_can_be_repeated(
    old, first, postgres, monkeypatch
):
    before, theirs = old.rows(), first.rows()
    with pytest.raises(Refused, match="first name an empty database"):
        old.run("move-store")
    old.configure(store=load_config(first.file).store)
    with pytest.raises(Refused, match="is in use: it has tables"):
        old.run("move-store")
    assert first.rows() == theirs

    old.configure(store=postgres.database())
    with (
        daemon_lock(old.folder / "state" / "server.lock", ""),
        pytest.raises(Refused, match="stop the server"),
    ):
        old.run("move-store")
    with monkeypatch.context() as patch, pytest.raises(Refused, match="differs from the original"):
        patch.setattr(move, "_copy", lambda *_: None)
        old.run("move-store")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("llmgw.server.growth.write_atomic", lambda *_: 1 / 0)
        old.run("move-store")
    old.run("move-store")
    assert old.rows() == before


def test_a_joined_server_has_the_clusters_authority_secrets_and_settings_and_a_key_of_its_own(
    first, tmp_path
):
    tls = credentials_for(Authority(tmp_path / "theirs"), first.folder / "tls", "gateway", "llmgw")
    first.configure(
        store=load_config(first.file).store,
        temporal=TEMPORAL | {"tls": {"cert": "tls/tls.crt", "key": "tls/tls.key", "server_name": "t"}},
        facility={"budgets": {"rack:r1": "17.3 kW"}, "estimates": {"gpu_power": {"h100": "700W"}}},
        engines={"vllm": {"version": "0.32.0"}},
        timings={"lost_after": "1.5m"},
        gateway=HTTPS | {"max_body": "10MiB"},
    )
    first.run("invite", invitation := tmp_path / "invitation")
    second = Machine(tmp_path / "second", agent_listen="127.0.0.1:7444")
    for _ in range(2):
        second.run("join", invitation, "--no-systemd", "--advertise", "b.example")
    with pytest.raises(Refused, match=r"write `advertise: c\.example` in"):
        second.run("join", invitation, "--no-systemd", "--advertise", "c.example")
    one, other = first.open(), second.open()
    for name in ("admin.token", "authority/ca.pem", "authority/task.secret", "authority/cluster.secret"):
        assert (second.folder / "state" / name).read_bytes() == (first.folder / "state" / name).read_bytes()
    assert one.credentials.key.read_bytes() != other.credentials.key.read_bytes()
    for key in ("store", "facility", "engines", "timings", "gateway"):
        assert getattr(other.config, key) == getattr(one.config, key)
    temporal = other.config.temporal
    assert (temporal.api_key, temporal.tls.server_name) == ("sesame", "t")
    assert (
        temporal.tls.key.is_relative_to(second.folder)
        and temporal.tls.key.read_bytes() == tls.key.read_bytes()
    )
    assert servers.advertised(other.config) == "b.example:7444"
    assert {path.stat().st_mode & 0o777 for path in (invitation, second.file, temporal.tls.key)} == {0o600}
    with pytest.raises(BadInput, match="exists; name a new file"):
        first.run("invite", invitation)


def test_no_machine_becomes_a_server_of_the_wrong_cluster(first, old, tmp_path, monkeypatch):
    with pytest.raises(Refused, match="need both `store` and `temporal`"):
        old.run("invite", tmp_path / "invitation")
    first.run("invite", invitation := tmp_path / "invitation")
    before = old.file.read_text()
    with pytest.raises(Refused, match="holds another cluster's state"):
        old.run("join", invitation, "--no-systemd")
    assert old.file.read_text() == before
    stranger = Machine(tmp_path / "stranger", store=load_config(first.file).store)
    with pytest.raises(Refused, match="run `llmgw server invite FILE` on one of its servers"):
        stranger.open()
    (tmp_path / "half").write_bytes(invitation.read_bytes()[:500])
    with pytest.raises(BadInput, match="is not a whole invitation"):
        stranger.run("join", tmp_path / "half", "--no-systemd")
    with monkeypatch.context() as patch, pytest.raises(Refused, match="Joining would migrate the store"):
        patch.setattr("llmgw.store.schema.HEAD", "9999")
        stranger.run("join", invitation, "--no-systemd")
    stranger.run("join", invitation, "--no-systemd")


def test_an_invitation_holds_no_secret_and_works_once_within_its_hour(first, tmp_path, monkeypatch):
    first.run("invite", invitation := tmp_path / "invitation")
    secrets = ["hunter", "sesame", "PRIVATE KEY", (first.folder / "state/admin.token").read_text().strip()]
    assert [secret for secret in secrets if secret in invitation.read_text()] == []
    second, third = Machine(tmp_path / "second"), Machine(tmp_path / "third")
    with pytest.raises(BadInput, match=r"Password for postgresql://llmgw@.*none was given"):
        second.run("join", invitation, "--no-systemd", typed="")
    with pytest.raises(Refused, match="password authentication failed") as refusal:
        second.run("join", invitation, "--no-systemd", typed="sesame")
    assert "sesame" not in str(refusal.value)
    second.run("join", invitation, "--no-systemd")
    with pytest.raises(Refused, match="was used already; write another"):
        third.run("join", invitation, "--no-systemd")

    monkeypatch.setattr(invitations, "LIFE", -1)
    first.run("invite", late := tmp_path / "late")
    with pytest.raises(Refused, match="has expired"):
        third.run("join", late, "--no-systemd")
    assert not (third.folder / "state").exists()
    assert first.rows()["sign_ins"]
    with closing(open_state(load_config(first.file)).store) as store, store.writing() as db:
        sign_ins.forget_expired(db)
    assert not first.rows()["sign_ins"]


def test_a_join_that_is_cut_short_starts_no_server_with_secrets_of_its_own_and_can_be_repeated(
    first, tmp_path, monkeypatch
):
    first.run("invite", invitation := tmp_path / "invitation")
    second = Machine(tmp_path / "second", store=load_config(first.file).store, temporal=TEMPORAL)
    for name in ("task.secret", "cluster.secret"):

        def write(path, content, name=name):
            write_atomic(path, content if path.name != name else 1 / 0)

        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(invitations, "write_atomic", write)
            second.run("join", invitation, "--no-systemd")
        with pytest.raises(Refused, match="`llmgw server join FILE` here"):
            second.open()
    with pytest.raises(Refused, match="was used already"):
        Machine(tmp_path / "third").run("join", invitation, "--no-systemd")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(invitations, "_spend", lambda *_: 1 / 0)
        second.run("join", invitation, "--no-systemd")
    second.run("join", invitation, "--no-systemd", typed="")
    assert not first.rows()["sign_ins"]
    secret = "state/authority/cluster.secret"
    assert (second.folder / secret).read_text() == (first.folder / secret).read_text()


def test_a_server_does_not_join_again_on_the_store_from_before_a_restore(first, tmp_path, postgres):
    first.run("invite", tmp_path / "old")
    (second := Machine(tmp_path / "second")).run("join", tmp_path / "old", "--no-systemd")
    first.run("backup", tmp_path / "backup")
    restored = Machine(tmp_path / "restored", store=(url := postgres.database()))
    restored.run("restore", tmp_path / "backup")
    restored.run("invite", invitation := tmp_path / "new")
    with pytest.raises(Refused, match="If the cluster was restored into it, change that line"):
        second.run("join", invitation, "--no-systemd")
    second.configure(store=f"{url}?connect_timeout=9", temporal=TEMPORAL, gateway=HTTPS)
    assert "has joined already" in second.run("join", invitation, "--no-systemd").stderr


def test_a_join_says_which_listeners_it_opens_wider_than_the_first_servers(first, tmp_path):
    fixed = {"listen": "192.0.2.1:8080", "agent_listen": "192.0.2.1:7443"}
    first.configure(store=load_config(first.file).store, temporal=TEMPORAL, gateway=HTTPS, **fixed)
    first.run("invite", invitation := tmp_path / "invitation")
    said = Machine(tmp_path / "second").run("join", invitation, "--no-systemd").stderr
    assert "`listen` is 0.0.0.0:8080" in said and "`agent_listen`" not in said


def test_a_server_that_has_left_is_not_in_the_way_of_its_new_self(first):
    config = load_config(first.file)
    renamed = config.model_copy(update={"advertise": "127.0.0.1"})
    with closing(open_state(config).store) as store, store.writing() as db:
        leave(db, servers.enter(db, config).id)
        servers.enter(db, renamed)
    assert [each["state"] for each in json.loads(first.run("list", "--json").stdout)] == ["down", "up"]


@pytest.mark.parametrize("temporal", [None, TEMPORAL | {"namespace": "other"}])
def test_a_server_with_another_temporal_is_refused(first, temporal):
    config = load_config(first.file)
    second = type(config)(store=config.store, agent_listen="127.0.0.1:7444", temporal=temporal)
    with closing(open_state(config).store) as store, store.writing() as db:
        servers.enter(db, config)
        with pytest.raises(
            Refused, match="with the namespace llmgw; servers that share a store need the same"
        ):
            servers.enter(db, second)


def test_the_certificate_of_a_server_that_left_the_list_raises_no_alert(first):
    cluster = open_state(config := load_config(first.file))
    with closing(cluster.store) as store, store.writing() as db:
        servers.enter(db, config)
        certificates.record(db, "key", Identity(Role.SERVER, "retired-head"), (now := time.time()) + 86400)
        *_, ends = control.measure(db, snapshot.read(db, cluster))
    days = {sample.labels["role"]: (sample.value - now) / 86400 for sample in ends.samples}
    assert days["server"] == pytest.approx(30, abs=0.1)


def test_two_servers_cannot_advertise_one_address(first):
    config = load_config(first.file)
    with closing(open_state(config).store) as store, store.writing() as db:
        servers.enter(db, config)
        with pytest.raises(Refused, match="set `advertise`"):
            servers.enter(
                db, config.model_copy(update={"agent_listen": "0.0.0.0:7443", "advertise": "127.0.0.1"})
            )


def test_a_gateway_elsewhere_gets_every_agent_api_and_no_secret_and_can_be_revoked(first, tmp_path):
    config = load_config(first.file)
    with closing(open_state(config).store) as store:
        with store.writing() as db:
            servers.enter(
                db, config.model_copy(update={"agent_listen": "127.0.0.1:7444", "drain_grace": 1.0})
            )
            servers.enter(db, config)
        listed = first.run("list")
        assert listed.stdout.count(" up ") == 2 and "differ" in listed.stderr
        first.run("issue-gateway", "edge-1", "--out", tmp_path / "edge")
        edge = load_config(tmp_path / "edge" / "server.yaml")
        assert (edge.gateway.servers, edge.store, edge.temporal) == (
            ["127.0.0.1:7443", "127.0.0.1:7444"],
            None,
            None,
        )
        holder = Holder.of((edge.gateway_dir / "pki" / "tls.crt").read_bytes())
        assert holder.identity == ("gateway", "edge-1")
        first.run("revoke-gateway", "edge-1")
        with store.reading() as db:
            assert certificates.revoked(db) == {holder.fingerprint}
    with pytest.raises(NotFound, match="no gateway 'edge-1'"):
        first.run("revoke-gateway", "edge-1")


@pytest.mark.parametrize(("listen", "tls"), [("127.0.0.1:8080", "cluster"), ("0.0.0.0:8080", "off")])
def test_a_gateway_elsewhere_is_plain_only_if_that_was_chosen_for_the_network(state, tmp_path, listen, tls):
    config = state.config.model_copy(update={"listen": listen, "gateway": GatewaySettings(tls="off")})
    assert load_config(growth.issue_gateway(config, "edge", tmp_path / "edge")).gateway.tls == tls
