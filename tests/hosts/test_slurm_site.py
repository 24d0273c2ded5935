"""Users, the shared path and containers on one host. Each test keeps to logins and paths of its own."""

import json
import subprocess

import pytest

from llmgw.agent.slurm.containers import PLUGIN
from llmgw.artifacts import conda, containers
from llmgw.artifacts.cache import Cache
from tests.support import slurm_site
from tests.support.github import StandInGitHub
from tests.support.hosts import Lab
from tests.support.waiting import until

# One process for a whole boot, since starting Python for each call would take most of the time.
SERVE = """
import json, os
from pathlib import Path
from llmgw.agent.slurm import containers, shared, users
from llmgw.util.errors import LlmgwError
from llmgw.proto.slurm_node import ContainerFiles, DesiredShare, DesiredUsers
os.umask(0o077)
state = Path("/root/state")
calls = {
    "users": lambda o: users.converge(o and DesiredUsers(**o), state),
    "lock": users.lock,
    "share": lambda o: shared.converge(o and DesiredShare(**o), state),
    "observe": lambda o: shared.observe(DesiredShare(**o)),
    "containers": lambda o, gpus=False: containers.converge(
        o and ContainerFiles(**o), lambda blob: Path("/exchange/cache/blobs", blob.sha256), gpus, state
    ),
    "ready": lambda: containers.ready(state),
}
while True:
    name, *arguments = json.loads(Path("/exchange/in").read_text())
    try:
        answer = calls[name](*arguments)
    except LlmgwError as error:
        answer = f"refused: {error}"
    except Exception as error:
        answer = f"crashed: {error!r}"
    Path("/exchange/out").write_text(json.dumps(answer))
"""


@pytest.fixture(scope="module")
def exchange(hosts_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchange")
    subprocess.run(["mkfifo", folder / "in", folder / "out"], check=True)
    (folder / "serve.py").write_text(SERVE)
    return folder


@pytest.fixture(scope="module")
def lab(hosts_root, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("site")) as lab:
        yield lab


@pytest.fixture(scope="module")
def host(lab, exchange, unpacked):
    (host,) = lab.boot("a", binds={"/bundle": unpacked, "/exchange": exchange})
    slurm_site.equip_nfs(host, exchange)
    unit = "[Service]\nExecStart=/bundle/bin/python -I /exchange/serve.py\n[Install]\nWantedBy=multi-user.target\n"
    host.write("/etc/systemd/system/serve.service", unit)
    host.run("systemctl enable --now serve")
    yield host
    host.halt(orderly=False)


@pytest.fixture
def call(host):
    def call(*request):
        done = host.run("cat >/exchange/in; cat /exchange/out", input=json.dumps(request), timeout=120)
        return json.loads(done.stdout)

    yield call
    assert call("share", None) is None


@pytest.fixture(scope="module")
def key(lab):
    return lab.identity.with_suffix(".pub").read_text().strip()


def people(*users, homes="/home", makes_homes=True):
    return {"users": users, "homes": homes, "makes_homes": makes_homes}


def log_in(lab, host, login):
    """Where the session starts, or None if it is refused."""
    options = ["BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none", "StrictHostKeyChecking=no"]
    options += ["UserKnownHostsFile=/dev/null"]
    command = ["ssh", "-F/dev/null", "-i", lab.identity, *(f"-o{each}" for each in options)]
    with lab.inside():
        until(lambda: host.run("ss -Hltn sport 22").stdout, "sshd to listen after its reload")
        done = subprocess.run([*command, f"{login}@{host.address}", "pwd"], capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def succeeds(host, script):
    return host.run(script, check=False).returncode == 0


def test_an_account_logs_in_by_key_until_it_is_removed_and_keeps_its_files(lab, host, call, key):
    site = "UsePAM no\nAuthorizedKeysFile .ssh/authorized_keys /etc/ssh/site/%u\n"
    host.write("/etc/ssh/sshd_config.d/90-site.conf", site)
    ana = {"login": "ana", "uid": 70001, "name": "Núñez, Ana: $(x) 李", "ssh_keys": [key]}
    assert call("users", people(ana)) == []
    assert log_in(lab, host, "ana") == "/home/ana"
    assert host.run("getent passwd ana").stdout.split(":")[4] == "Núñez Ana $(x) 李,,,,llmgw"
    assert host.run("stat -c '%U:%G %a' /home/ana{,/.bashrc}").stdout == "ana:ana 700\nana:ana 644\n"
    assert "usepam no\n" in host.run("sshd -T").stdout
    assert ".ssh/authorized_keys /etc/ssh/site/%u\n" in host.run("sshd -T -C user=ana").stdout
    assert "llmgw" not in host.run("sshd -T -C user=admin").stdout

    assert call("users", people(ana | {"ssh_keys": []})) == []
    assert log_in(lab, host, "ana") is None
    host.run("su ana -c 'cd; mkdir .ssh; cat >.ssh/authorized_keys'", input=key)
    assert call("users", None) == []
    assert log_in(lab, host, "ana") == "/home/ana"

    host.run("usermod --comment 'Ana N' ana")
    assert call("users", people(ana | {"locked": True})) == []
    assert log_in(lab, host, "ana") is None
    assert succeeds(host, "test -s /home/ana/.ssh/authorized_keys -a ! -e /etc/ssh/llmgw_keys/ana")
    assert call("users", people(ana)) == []
    assert log_in(lab, host, "ana") == "/home/ana"
    host.run("rm /etc/ssh/sshd_config.d/90-site.conf; systemctl reload ssh")
    assert log_in(lab, host, "admin") == "/home/admin"
    assert log_in(lab, host, "ana") == "/home/ana"

    assert call("lock", ["ana", "admin", "nobody-at-all"]) is None
    assert (log_in(lab, host, "ana"), log_in(lab, host, "admin")) == (None, "/home/admin")


def test_users_and_groups_that_llmgw_did_not_make_are_left_alone(host, call, key):
    assert call("users", people()) == []
    host.run("useradd -u 70010 ben; useradd -u 70011 theirs; groupadd lab; groupadd -g 70013 other")
    before = host.run("cat /etc/{passwd,shadow,group,gshadow}").stdout
    logins = enumerate(["ben", "cy", "lab", "di"], 70010)
    users = [{"login": login, "uid": uid, "ssh_keys": [key]} for uid, login in logins]
    assert call("users", people(*users, {"login": "theirs", "uid": 70011, "locked": True})) == [
        "account ben is not set up here: a user of that name exists that llmgw did not make",
        "account cy is not set up here: the user theirs has its uid 70011",
        "account lab is not set up here: a group of that name exists that llmgw did not make",
        "account di is not set up here: the group other has its gid 70013",
    ]
    assert host.run("cat /etc/{passwd,shadow,group,gshadow}").stdout == before
    assert host.run("ls /etc/ssh/llmgw_keys", check=False).stdout == ""


def test_hundreds_of_users_leave_the_user_files_sound(host, call, key):
    modes = host.run("stat -c '%U:%G %a' /etc/{passwd,shadow,group,gshadow}").stdout
    users = [{"login": f"u{uid}", "uid": uid, "ssh_keys": [key]} for uid in range(71000, 71300)]
    assert call("users", people(*users, makes_homes=False)) == []
    assert host.run("id -Gn u71299").stdout == "u71299 llmgw-accounts\n"
    assert succeeds(host, "test ! -e /home/u71299 -a -s /etc/ssh/llmgw_keys/u71299")
    assert succeeds(host, "pwck -qr && grpck -r")
    assert host.run("stat -c '%U:%G %a' /etc/{passwd,shadow,group,gshadow}").stdout == modes


def test_root_makes_no_home_through_a_link_or_in_an_empty_mount_point(host, call):
    eve, fay = {"login": "eve", "uid": 70020}, {"login": "fay", "uid": 70021}
    host.run(
        "mkdir /later /kept; mkdir -m 1777 /open; su admin -c 'ln -s /kept /open/home; ln -s /kept /open/eve'"
    )
    assert "others than root can replace" in call("users", people(eve, homes="/open/home"))
    assert "is not eve's" in call("users", people(eve, fay, homes="/open"))[0]
    assert host.run("stat -c %U /kept /open/fay; ls -A /kept").stdout == "root\nfay\n"

    present = {"path": "/later", "role": "present"}
    assert call("share", present) is None
    assert call("observe", present) == "missing"
    assert "the shared path /later is missing" in call("users", people(eve, homes="/later/home"))
    assert host.run("ls -A /later; getent passwd eve | cut -d: -f6").stdout == "/later/home/eve\n"
    host.run("mount -t tmpfs -o mode=755 tmpfs /later")
    assert call("observe", present) == "mounted"
    assert call("users", people(eve, homes="/later/home")) == []
    assert succeeds(host, "su eve -c 'touch ~/mine'")
    assert call("share", None) is None
    assert succeeds(host, "mountpoint /later")


def test_a_path_is_exported_to_just_its_clients_beside_the_sites_exports(host, call):
    def live():
        return sorted(line.partition("(")[0] for line in host.read("/var/lib/nfs/etab").splitlines())

    host.run("exportfs -i -o ro site:/srv")
    orders = {"path": "/lab data", "role": "export", "clients": ["10.77.0.12", "fd77::13"]}
    assert call("observe", orders) == "missing"
    assert call("share", orders) is None
    assert live() == ["/lab\\040data\t10.77.0.12", "/lab\\040data\tfd77::13", "/srv\tsite"]
    assert call("observe", orders) == "exported"
    host.run("systemctl stop nfs-server")
    assert call("observe", orders) == "missing"

    assert call("share", orders | {"clients": ["fd77::13"]}) is None
    assert call("observe", orders) == "exported"
    assert live() == ["/lab\\040data\tfd77::13", "/srv\tsite"]
    assert host.read("/etc/exports.d/llmgw.exports").splitlines()[1:] == [
        "/lab\\040data fd77::13(rw,sync,root_squash,subtree_check)"
    ]
    assert call("share", orders | {"clients": []}) is None
    assert "/lab" not in host.read("/etc/exports.d/llmgw.exports")
    assert (call("share", orders), call("share", None)) == (None, None)
    assert live() == ["/srv\tsite"]


def test_only_a_whole_file_system_is_exported_without_the_subtree_check_and_a_live_export_stays(host, call):
    def exported(path):
        assert call("share", {"path": path, "role": "export", "clients": ["127.0.0.2"]}) is None
        return host.read("/var/lib/nfs/etab").split(",")[-1].strip()

    host.run("mkdir /disk; mount -t tmpfs tmpfs /disk")
    assert (exported("/disk"), exported("/disk/part")) == ("no_subtree_check)", "subtree_check)")
    host.run("sed -i s/subtree/no_subtree/ /etc/exports.d/llmgw.exports")
    assert exported("/disk/part") == "no_subtree_check)"


def test_a_mount_hides_nothing_and_is_never_forced_off(host, call):
    host.run("mkdir -p /remote/{one,two} '/my team'; touch /remote/one/1 /remote/two/2 '/my team/local'")
    orders = {"path": "/my team", "role": "mount", "source": "files:/one"}
    assert "/my team is not empty" in call("share", orders)
    host.run("rm '/my team/local'; mount -t tmpfs tmpfs '/my team'")
    assert "tmpfs is mounted on /my team" in call("share", orders)
    assert call("observe", orders) == "missing"
    host.run("umount '/my team'")
    assert "cannot mount files:/typo" in call("share", orders | {"source": "files:/typo"})
    assert call("share", orders) is None
    assert call("share", orders | {"source": None}) is None
    assert call("observe", orders | {"source": None}) == "mounted"

    host.run(
        "systemd-run --unit=busy --service-type=exec sh -c \"cd '/my team'; touch held; exec sleep 999\""
    )
    until(lambda: succeeds(host, "test -e /remote/one/held"), "a process in the folder")
    moved = orders | {"source": "files:/two"}
    assert "never forces" in call("share", moved)
    assert "never forces" in call("share", None)
    assert call("observe", moved) == "missing"
    host.run("test -e '/my team/1' && systemctl is-active busy && systemctl stop busy")
    assert call("share", moved) is None
    assert host.run("ls '/my team'").stdout == "2\n"
    assert call("share", None) is None
    assert host.run("ls '/my team'; find /etc/systemd/system -name '*team*'").stdout == ""


def test_containers_follow_slurm_and_come_back_with_the_mount_after_a_reboot(host, call, exchange):
    slurm_site.equip_compiler(host, exchange)
    with StandInGitHub(exchange / "github") as github:
        given = slurm_site.publish_containers(
            github.folder, exchange, slurm_site.loadable_plugin(host, exchange)
        )
        cache = Cache(exchange / "cache")
        fetched = containers.fetch(cache, github.url, conda.host_platform(), "deb", given, lambda _: None)
    orders = fetched.model_dump() | {"shared": "/our data"}
    assert "NVIDIA's Container Toolkit" in call("containers", orders, True)
    assert call("ready") is False
    assert call("containers", orders) is None
    assert call("ready") is True
    assert "\n/our\\040data /our\\040data none " in host.read("/etc/enroot/mounts.d/50-llmgw.fstab")
    host.write("/root/slurm/slurm.conf", "ClusterName=c\nSlurmctldHost=localhost\n")
    host.write("/root/slurm/plugstack.conf", f"required {PLUGIN}\n")
    host.run(f"su admin -c 'test -r {PLUGIN}' && SLURM_CONF=/root/slurm/slurm.conf srun --help")

    def built():
        return host.run(f"stat -c '%i %y' {PLUGIN}").stdout

    first = built()
    assert (call("containers", orders), call("containers", None), built()) == (None, None, first)
    host.run("touch /usr/sbin/slurmd /no-build; cp -a /usr/include/slurm /root/headers")
    assert call("ready") is False
    assert "spank.h: error" in call("containers", orders)
    host.run("rm /no-build; sed -i 's/0x.*/0x150808/' /usr/include/slurm/*")
    assert "the same version as slurmd" in call("containers", orders)
    assert (call("ready"), built()) == (False, first)
    host.run("cp /root/headers/* /usr/include/slurm")
    assert (call("containers", orders), call("ready")) == (None, True)
    assert built() != first

    def folders():
        return host.run(
            "setpriv --reuid=1000 --regid=1000 --clear-groups env -i /usr/bin/enroot"
        ).stdout.split()

    host.run("cd /var/lib/enroot; setpriv --reuid=65534 sh -c 'mkdir -m 777 1000; ln -s /home/admin 1000.1'")
    own = ["/run/enroot/1000", "/var/lib/enroot/1000.2/cache", "/var/lib/enroot/1000.2/data"]
    assert folders() == own
    assert host.run("stat -c '%U %a' /run/enroot/1000 /var/lib/enroot/1000.2").stdout == "admin 700\n" * 2

    host.run("rm -r /var/lib/enroot/1000; mkdir -p /remote/kept")
    mount = {"path": "/our data", "role": "mount", "source": "files:/kept"}
    assert call("share", mount) is None
    host.reboot()
    until(lambda: call("observe", mount) == "mounted", "the mount")
    assert (call("ready"), folders()) == (True, own)
