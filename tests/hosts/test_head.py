"""`make install` and `server init`, on a machine that has systemd."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from llmgw.artifacts.cache import Cache
from llmgw.worker.embedded import process as temporal
from tests.gateway.harness import localhost_certificate
from tests.support.places import CHECKOUT
from tests.support.waiting import until

SERVER, GATEWAY = "llmgw-server", "llmgw-gateway"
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


def status_of(lab, head, key, port=8080, scheme="http"):
    with lab.inside(), httpx.Client(trust_env=False, verify=False) as client:
        try:
            url = f"{scheme}://{head.address}:{port}/v1/models"
            return client.get(url, headers={"Authorization": f"Bearer {key}"}).status_code
        except httpx.TransportError:
            return None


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
    head.write(config, "state_dir: state\nlisten: 0.0.0.0:22\n", 0o600)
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
    until(lambda: status_of(lab, head, key, 443, "https") == 200, "the gateway to learn the key")
    assert len(head.run(f"ps -o pid= --ppid {pid_of(head, GATEWAY)}").stdout.split()) == 2
    assert head.run("stat -c '%U %a' /run/llmgw-gateway/tls.key").stdout == f"{GATEWAY} 400\n"
    head.run(f"systemctl stop {GATEWAY}")
    stopped = head.run(f"systemctl show --property TimeoutStopUSec,Result {GATEWAY}").stdout
    assert set(stopped.splitlines()) == {"TimeoutStopUSec=5min 20s", "Result=success"}


@pytest.mark.long
def test_an_upgrade_switches_at_once_and_init_moves_the_services_to_it(lab, install):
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

    head.run("llmgw server init")
    for unit in (SERVER, GATEWAY):
        assert head.read(f"/proc/{pid_of(head, unit)}/cmdline").startswith(str(link.readlink().parent))
