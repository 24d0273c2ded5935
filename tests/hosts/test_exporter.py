import hashlib
import shlex
import subprocess

import httpx
import pytest

from llmgw.host.exporter import UNIT
from tests.support.github import StandInGitHub, program_in
from tests.support.waiting import until

SET_UP = """
import sys
from pathlib import Path
from llmgw.host.exporter import set_up
from llmgw.util.errors import Refused
try:
    print(set_up(Path(sys.argv[2]) if sys.argv[2:] else None, sys.argv[1]))
except Refused as error:
    print("refused:", error)
"""


@pytest.fixture
def host(lab, unpacked):
    (host,) = lab.boot("a", binds={"/bundle": unpacked})
    use_mirror(host, f"http://{lab.address}:9")
    return host


def use_mirror(host, url):
    host.run("rm -f /etc/apt/sources.list.d/*")
    host.write("/etc/apt/sources.list", f"deb [trusted=yes] {url} ./\n")


def set_up(host, program=None, address=None):
    command = ["/bundle/bin/python", "-I", "-c", SET_UP, address or host.address]
    if program:
        host.write("/root/upload", program, 0o600)
        command.append("/root/upload")
    said = host.run(f"umask 077; {shlex.join(command)}").stdout
    host.run("test ! -e /root/upload")
    return said


def serves(lab, address):
    with lab.inside():
        try:
            return "\nnode_load1 " in httpx.get(f"http://{address}:9100/metrics", trust_env=False).text
        except httpx.ConnectError:
            return False


def pid(host, unit=UNIT):
    return int(host.run(f"systemctl show -p MainPID --value {unit}").stdout)


@pytest.mark.long
def test_the_uploaded_exporter_runs_unprivileged_and_survives_repeats_and_a_reboot(lab, host):
    program = program_in(lab.exporter_deb)
    assert set_up(host, program).startswith("Installed")
    assert serves(lab, host.address)
    assert not serves(lab, f"[{host.address6}]")
    first = pid(host)
    assert host.run(f"stat -c %U /proc/{first}").stdout == "llmgw-exporter\n"

    assert set_up(host, program).startswith("Kept")
    assert set_up(host).startswith("Kept")
    assert "refused: the node exporter does not run" in set_up(host, b"\x7fELF for another machine")
    assert pid(host) == first

    assert set_up(host, program + b"newer").startswith("Installed")
    assert pid(host) != first
    assert f"`journalctl -u {UNIT}`" in set_up(host, address="10.77.0.250")
    assert set_up(host, address=host.address6).startswith("Kept")
    host.reboot()
    until(lambda: serves(lab, f"[{host.address6}]"), "the exporter")


@pytest.mark.long
def test_the_distributions_exporter_is_the_fallback_and_then_left_alone(lab, host, tmp_path):
    said = set_up(host)
    assert said.startswith("refused: the distribution's node exporter cannot be installed")
    assert "--no-node-exporter" in said

    host.run("systemd-run --unit=other /bundle/bin/python -m http.server --directory /srv 9100")
    until(lambda: host.run("grep -q ':238C ' /proc/net/tcp*", check=False).returncode == 0, "the listener")
    assert f"(pid {pid(host, 'other')}) holds port 9100" in set_up(host, program_in(lab.exporter_deb))
    host.run("systemctl stop other")

    deb = lab.exporter_deb.read_bytes()
    fields = subprocess.run(["dpkg-deb", "--field", lab.exporter_deb], capture_output=True, text=True).stdout
    with lab.inside(), StandInGitHub(tmp_path / "mirror", lab.address) as mirror:
        (mirror.folder / "exporter.deb").write_bytes(deb)
        digest = hashlib.sha256(deb).hexdigest()
        (mirror.folder / "Packages").write_text(
            f"{fields}Filename: exporter.deb\nSize: {len(deb)}\nSHA256: {digest}\n"
        )
        use_mirror(host, mirror.url)
        assert set_up(host).startswith("Installed the distribution's")
    assert serves(lab, host.address)

    theirs = pid(host, "prometheus-node-exporter")
    assert "left alone" in set_up(host, program_in(lab.exporter_deb))
    assert (pid(host, "prometheus-node-exporter"), pid(host)) == (theirs, 0)
