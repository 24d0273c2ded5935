"""`make install` and `server init`, on a machine that has systemd."""

import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest

from llmgw.artifacts.cache import Cache
from llmgw.server.embedded import process as temporal
from tests.gateway.harness import localhost_certificate
from tests.gateway.restarts import Client
from tests.support import fake_engine, first_release
from tests.support.places import CHECKOUT
from tests.support.room import use_red_hats_sudo_path
from tests.support.waiting import until

SERVER, GATEWAY = "llmgw-server", "llmgw-gateway"
CONFIG = "/etc/llmgw/server.yaml"
SOURCE = ("Makefile", "README.md", "pyproject.toml", "requirements.lock", "llmgw", "scripts")


class Install:
    """Installs into a folder that it and the host see as /srv, from a checkout that it cannot write to."""

    def __init__(self, folder, cache):
        self.source, self.prefix, self.cache = folder / "source", folder / "prefix", cache
        self.source.mkdir()
        self.prefix.mkdir()
        subprocess.run(["cp", "-r", *SOURCE, self.source], cwd=CHECKOUT, check=True)
        # The only Python on offer lies where the gateway's user may not go.
        self.python = folder / "private" / "bin" / "python"
        subprocess.run(
            [sys.executable, "-m", "venv", "--copies", "--without-pip", folder / "private"], check=True
        )

    def make(self):
        script = 'mount --bind "$1" /srv; mount --bind -o ro "$2" "$2"; umask 077; make -C "$2" install PREFIX=/srv'
        return subprocess.run(
            ["unshare", "--mount", "sh", "-ec", script, "sh", self.prefix, self.source],
            env=os.environ | {"LLMGW_CACHE": str(self.cache), "PYTHON": str(self.python)},
            capture_output=True,
            text=True,
        )

    def boot(self, lab):
        (head,) = lab.boot("head", binds={"/srv": self.prefix, "/var/cache/llmgw": self.cache})
        head.run("ln -s /srv/bin/llmgw /usr/local/bin/llmgw")
        return head


@pytest.fixture(scope="module")
def install(hosts_root, tmp_path_factory, shared_cache):
    folder = tmp_path_factory.mktemp("install")
    install = Install(folder, shared_cache)
    done = install.make()
    assert done.returncode == 0, done.stderr
    assert "brings its own" in done.stderr
    temporal.fetch(Cache(shared_cache), lambda _: None)
    yield install
    shutil.rmtree(folder)


def pid_of(head, unit):
    return head.run(f"systemctl show --property MainPID --value {unit}").stdout.strip()


def environment_of(head, unit):
    return dict(
        pair.split("=", 1) for pair in head.read(f"/proc/{pid_of(head, unit)}/environ").split("\0")[:-1]
    )


def status_of(lab, head, key, port=8080, scheme="https"):
    with lab.inside(), httpx.Client(trust_env=False, verify=False) as client:
        try:
            url = f"{scheme}://{head.address}:{port}/v1/models"
            return client.get(url, headers={"Authorization": f"Bearer {key}"}).status_code
        except httpx.TransportError:
            return None


def cluster_trust(head):
    return ssl.create_default_context(cadata=head.run("llmgw ctl ca").stdout)


@contextmanager
def chat_model(lab, head, folder):
    """An endpoint on the lab's switch, which is where the block runs. Gives a key."""
    with lab.inside(), fake_engine.TcpServer((lab.address, 0), fake_engine.Handler) as engine:
        engine.folder = folder
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        try:
            model = {"name": "chat", "endpoints": [f"http://{lab.address}:{engine.server_port}/v1"]}
            head.write("/root/models.yaml", json.dumps({"models": [model]}))
            head.run("llmgw ctl apply -f /root/models.yaml")
            yield json.loads(head.run("llmgw ctl keys create load --json").stdout)["key"]
        finally:
            engine.shutdown()


def gateway_processes(head):
    """A process that has ended and is not yet reaped has no memory, and does not count."""
    lines = head.run(f"ps -o pid=,vsz= -u {GATEWAY}", check=False).stdout.splitlines()
    return [pid for pid, memory in map(str.split, lines) if int(memory)]


@pytest.mark.long
def test_red_hats_sudo_finds_the_command_and_nobody_elses_is_replaced(lab, install):
    # With the release there already, the host needs no Python and no packages.
    (head,) = lab.boot("head", binds={"/srv": install.prefix, "/mnt": install.source})
    head.run("ln -s /srv/lib/llmgw /usr/local/lib/llmgw")
    use_red_hats_sudo_path(head)
    make_install = "sudo PREFIX=/usr/local sh /mnt/scripts/install.sh"

    head.write("/usr/local/bin/llmgw", "theirs")
    assert "so it is not replaced" in head.ssh(make_install).stderr
    assert head.read("/usr/local/bin/llmgw") == "theirs"
    head.run("rm /usr/local/bin/llmgw; ln -s theirs /usr/bin/llmgw")
    assert "sudo /usr/local/bin/llmgw server init" in head.ssh(make_install).stderr
    assert head.run("readlink /usr/bin/llmgw").stdout == "theirs\n"
    head.run("rm /usr/bin/llmgw")
    for _ in range(2):
        assert "sudo llmgw server init" in head.ssh(make_install).stderr
    assert head.ssh("sudo llmgw --version").returncode == 0


@pytest.mark.long
def test_no_restart_and_no_renewal_refuses_a_request(lab, install, tmp_path):
    head = install.boot(lab)
    head.run("llmgw server init")
    settings, trust = head.read(CONFIG), cluster_trust(head)
    with chat_model(lab, head, tmp_path) as key:
        client = Client(head.address, 8080, key, trust)

        def shown():
            with closing(client.connect()) as connection:
                connection.connect()
                return connection.sock.getpeercert(binary_form=True)

        with client.load(), client.long_stream(tmp_path, "first"):
            before = pid_of(head, GATEWAY)
            head.run(f"systemctl restart {GATEWAY}")
            assert pid_of(head, GATEWAY) != before

            settings = settings.replace("gateway:\n", "gateway:\n  workers: 2\n")
            head.write(CONFIG, settings + "timings: {certificate_life: 2m}\n")
            with client.long_stream(tmp_path, "second"):
                head.run("llmgw server init")
            before, certificate = pid_of(head, GATEWAY), shown()
            head.run("rm /var/lib/llmgw/listeners/gateway.pem")
            until(lambda: shown() != certificate, "the cluster's new certificate")

            # `server init` stops at a bad file, and a restart with one leaves the old gateway serving.
            head.write(CONFIG, settings.replace("tls: cluster", ""))
            assert "must state `gateway.tls`" in head.run("llmgw server init", check=False).stderr
            assert pid_of(head, GATEWAY) == before
            assert head.run(f"systemctl restart {GATEWAY}", check=False).returncode
        assert gateway_processes(head)
        # Though the unit has no process of its own by now.
        head.run(f"systemctl stop {GATEWAY}")
        until(lambda: not gateway_processes(head), "every gateway to stop")

        def renew():
            for file in localhost_certificate(tmp_path):
                head.write(f"/root/{file.name}", file.read_bytes(), 0o600)
            return ssl.PEM_cert_to_DER_cert((tmp_path / "certificate.pem").read_text())

        trust.check_hostname, trust.verify_mode = False, ssl.CERT_NONE
        certificate = renew()
        head.write(
            CONFIG, settings.replace("cluster ", "{certificate: /root/certificate.pem, key: /root/key.pem} ")
        )
        head.run(f"systemctl start {GATEWAY}")
        assert shown() == certificate
        with client.long_stream(tmp_path, "third"):
            with client.load():
                before, certificate = pid_of(head, GATEWAY), renew()
                until(lambda: shown() == certificate, "the renewed files")
                assert pid_of(head, GATEWAY) == before

                narrower = head.read(CONFIG).replace("0.0.0.0:8080", f"{head.address}:8080")
                head.write(CONFIG, narrower)
                head.run(f"systemctl restart {GATEWAY}")
            head.run(f"systemctl --no-block stop {GATEWAY}")
            until(lambda: status_of(lab, head, key) is None, "the port to close")
            assert head.run(f"systemctl is-active {GATEWAY}", check=False).stdout == "deactivating\n"
        head.run(f"systemctl stop {GATEWAY}")
        assert not gateway_processes(head)


def test_init_starts_a_server_and_a_confined_gateway_that_outlast_a_reboot(lab, install):
    head = install.boot(lab)
    refused = head.ssh("llmgw server init")
    assert refused.returncode == 1
    assert "use sudo" in refused.stderr and "--no-systemd" in refused.stderr
    head.run("test ! -e /etc/llmgw")

    token, proxy = """hf_a b"c'd\\e$HOME`x`%n#""", "http://127.0.0.1:9"
    done = head.ssh(f"umask 077; sudo HF_TOKEN={shlex.quote(token)} https_proxy={proxy} llmgw server init")
    assert done.returncode == 0, done.stderr
    assert "sudo llmgw node add user@host" in done.stderr
    assert head.run("stat -c '%U %a' /etc/llmgw/server.env").stdout == "root 600\n"
    assert (
        environment_of(head, SERVER).items()
        >= {"HF_TOKEN": token, "HTTPS_PROXY": proxy, "HOME": "/root"}.items()
    )
    assert not environment_of(head, GATEWAY).keys() & {"HF_TOKEN", "HTTPS_PROXY"}
    key = json.loads(head.run("llmgw ctl keys create app --json").stdout)["key"]
    until(lambda: status_of(lab, head, key) == 200, "the gateway to learn the key")

    server, gateway = pid_of(head, SERVER), pid_of(head, GATEWAY)
    head.run("touch /root/a /home/admin/b /tmp/c")
    head.run(f"nsenter --target {server} --mount ls /root/a /home/admin/b /tmp/c")
    assert head.run(f"ps -o user:20= {gateway}").stdout.strip() == GATEWAY
    assert "admin.token" in head.run("ls /var/lib/llmgw").stdout
    as_gateway = (
        f"nsenter --target {gateway} --mount setpriv --reuid {GATEWAY} --regid {GATEWAY} --clear-groups"
    )
    found = head.run(f"{as_gateway} find /var/lib/llmgw /etc/llmgw /home /tmp -type f -readable", check=False)
    assert "/var/lib/llmgw': Permission denied" in found.stderr.replace("\u2019", "'")
    assert set(found.stdout.split()) <= {"/etc/llmgw/server.yaml"}
    assert "another user" in head.run("llmgw gateway run", check=False).stderr

    settings = head.read("/etc/llmgw/server.env")
    head.run("HF_TOKEN=other llmgw server init")
    assert (pid_of(head, SERVER), pid_of(head, GATEWAY)) == (server, gateway)
    assert head.read("/etc/llmgw/server.env") == settings

    # With the server off, only the table that the gateway saved can know the key.
    head.run(f"systemctl disable {SERVER}")
    head.reboot()
    until(lambda: status_of(lab, head, key) == 200, "the gateway to serve after the reboot")
    head.run("llmgw server init")
    assert head.run(f"systemctl is-enabled {SERVER}").stdout == "enabled\n"


@pytest.mark.long
def test_init_takes_awkward_paths_and_explains_a_service_that_cannot_start(lab, install, tmp_path):
    head = install.boot(lab)
    config = Path("""/root/it's "100%n" $HOME [a]*: é\\x/server.yaml""")
    flag = f"--config {shlex.quote(str(config))}"
    head.write(config, "state_dir: state\nlisten: 0.0.0.0:22\ngateway: {tls: off}\n", 0o600)
    failed = head.run(f"HF_TOKEN=secret llmgw server init {flag}", check=False)
    assert failed.returncode == 1
    assert "llmgw-gateway.service does not start" in failed.stderr
    assert "port 22 is already in use" in failed.stderr

    for file in localhost_certificate(tmp_path):
        head.write(config.with_name(file.name), file.read_bytes(), 0o600)
    gateway = "{workers: 2, finish_streams: 5m, tls: {certificate: certificate.pem, key: key.pem}}"
    head.write(config, f"state_dir: state\nlisten: 0.0.0.0:443\ngateway: {gateway}\n", 0o600)
    head.run(f"llmgw server init {flag}")
    assert environment_of(head, SERVER)["HF_TOKEN"] == "secret"
    mounts = head.run(f"systemctl show --property RequiresMountsFor --value {SERVER}").stdout
    assert "100%n" in mounts
    key = json.loads(head.run(f"llmgw ctl keys create app --json {flag}").stdout)["key"]
    until(lambda: status_of(lab, head, key, 443) == 200, "the gateway to learn the key")
    supervisor = head.run(f"ps -o pid= --ppid {pid_of(head, GATEWAY)}").stdout.strip()
    assert len(head.run(f"ps -o pid= --ppid {supervisor}").stdout.split()) == 2
    assert head.run("stat -c '%U %a' /run/llmgw-gateway/tls.key").stdout == f"{GATEWAY} 400\n"
    head.run(f"systemctl stop {GATEWAY}")
    stopped = head.run(f"systemctl show --property TimeoutStopUSec,Result {GATEWAY}").stdout
    assert set(stopped.splitlines()) == {"TimeoutStopUSec=5min 20s", "Result=success"}


@pytest.mark.long
def test_an_upgrade_switches_at_once_and_init_moves_the_services_to_it(lab, install, tmp_path):
    head = install.boot(lab)
    head.run("llmgw server init")
    before, link = (pid_of(head, SERVER), pid_of(head, GATEWAY)), install.prefix / "bin" / "llmgw"
    first = link.readlink()
    assert install.make().returncode == 0
    assert link.readlink() == first

    with (install.source / "llmgw" / "__init__.py").open("a") as file:
        file.write("# A later release.\n")
    unused = install.prefix / "lib" / "llmgw" / "0123456789ab"
    unused.mkdir()
    done = install.make()
    assert done.returncode == 0, done.stderr
    assert link.readlink() != first
    assert not unused.exists()
    head.run(f"{first} --version")
    assert (pid_of(head, SERVER), pid_of(head, GATEWAY)) == before

    with chat_model(lab, head, tmp_path) as key:
        client = Client(head.address, 8080, key, cluster_trust(head))
        with client.load(), client.long_stream(tmp_path, "go"):
            head.run("llmgw server init")
    for unit in (SERVER, GATEWAY):
        assert head.read(f"/proc/{pid_of(head, unit)}/cmdline").startswith(str(link.readlink().parent))


@pytest.mark.long
def test_the_first_release_is_upgraded_with_its_port_open_once_tls_is_stated(lab, install, tmp_path):
    (folder := tmp_path / "first").mkdir()
    first = Install(folder, install.cache)
    # The upgrade below runs on the lab's network, which has no packages, so this release must be there already.
    subprocess.run(["cp", "-aT", install.prefix, first.prefix], check=True)
    shutil.rmtree(first.source)
    first_release.check_out(first.source)
    assert (done := first.make()).returncode == 0, done.stderr
    head = first.boot(lab)
    head.run("llmgw server init")
    with chat_model(lab, head, tmp_path) as key:
        first.source = install.source
        assert (done := first.make()).returncode == 0, done.stderr
        client, before = Client(head.address, 8080, key), (pid_of(head, SERVER), pid_of(head, GATEWAY))
        # That release closes idle connections as it stops, so only new ones are sure to be answered.
        with client.load(keep_alive=[False] * 4), client.long_stream(tmp_path, "go"):
            head.run("llmgw server backup /root/earlier.backup")
            assert "gateway: {tls: off}" in head.run("llmgw server init", check=False).stderr
            assert (pid_of(head, SERVER), pid_of(head, GATEWAY)) == before
            head.write(CONFIG, head.read(CONFIG) + "gateway: {tls: off}\n")
            head.run("llmgw server init")
            assert pid_of(head, GATEWAY) != before[1] and before[1] in gateway_processes(head)
            head.run(f"systemctl restart {GATEWAY}")
        until(lambda: before[1] not in gateway_processes(head), "the old gateway to end")
    head.run("llmgw server restore /root/earlier.backup --config /root/restored/server.yaml")
