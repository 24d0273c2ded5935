"""Machines with real systemd, sshd and sudo, no Python and no route out. docs/architecture.md shows their use."""

import shlex
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

import psutil

from tests.support import host_root
from tests.support.namespaces import Network, new_groups, remove_abandoned_groups, remove_group
from tests.support.places import roomy_folder
from tests.support.waiting import until

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# The first process of a pid and a mount namespace, so that its end takes every process and mount along.
# A line on its input shuts the host down. The input's end, which a killed run causes too, cuts the power.
KEEPER = """
mkdir -p /run/systemd
mount -t tmpfs tmpfs /run/systemd
mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root
exec 3<&0
systemd-nspawn --boot --directory=root --register=no --keep-unit --console=pipe \
    --resolv-conf=off --timezone=off --link-journal=no \
    --network-namespace-path=/proc/1/ns/net --capability=CAP_NET_ADMIN "$@" </dev/null &
host=$!
{ while read -r _; do kill $host; done; kill -KILL $host; } <&3 &
wait $host
"""


def _new_key(path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path], check=True)


def _side_by_side(action, hosts):
    with ThreadPoolExecutor(max(len(hosts), 1)) as pool:
        list(pool.map(action, hosts))


class Host:
    def __init__(self, lab, name, number, hostname, binds):
        self.name = name
        self.hostname = hostname
        self.address = f"10.77.0.{number}"
        self.address6 = f"fd77::{number}"
        # The same at every boot, or the neighbours would go on using the old one.
        self._mac = f"02:77:00:00:00:{number:02x}"
        self._lab = lab
        self._number = number
        self._binds = binds
        self._disk = lab.disks / f"host-{number}"
        self._keeper = None
        self._init = None
        self._held = ExitStack()

    def run(self, script, check=True, input=None, timeout=300):
        """Runs shell text as root. It needs neither sshd nor sudo."""
        assert self._keeper, f"{self.name} is not running"
        done = self._execute(
            script,
            input=input or "",
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=timeout,
            umask=0o022,
        )
        assert not (check and done.returncode), (
            f"on {self.name}, `{script}` ended with {done.returncode}:\n{done.stdout}{done.stderr}"
        )
        return done

    def _execute(self, script, **how):
        assert self._init, f"{self.name} is not running"
        enter = ["nsenter", f"--target={self._init.pid}", "--all", "--root", "--wd"]
        env = {"PATH": PATH, "HOME": "/root", "USER": "root", "LANG": "C.UTF-8"}
        return subprocess.run([*enter, "/bin/bash", "-c", script], env=env, **how)

    def _ssh_command(self, *first_options):
        """For the lab's folder and its switch. It records no host key."""
        options = [*first_options, "BatchMode=yes", "IdentitiesOnly=yes", "IdentityAgent=none"]
        options += ["ConnectTimeout=5", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        options += ["LogLevel=ERROR"]
        return ["ssh", "-F", "/dev/null", "-i", self._lab.identity.name, *(f"-o{each}" for each in options)]

    def ssh(self, script):
        """Runs shell text as `admin`, from the switch."""
        with self._lab.inside():
            return subprocess.run(
                [*self._ssh_command(), f"admin@{self.address}", script],
                cwd=self._lab.folder,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
            )

    def write(self, path, content, mode=0o644):
        """Takes text or bytes, and makes the folders above."""
        if isinstance(content, bytes):
            content = content.decode(errors="surrogateescape")
        self.run(f"install -D -T -m {mode:o} <(cat) {shlex.quote(str(path))}", input=content)

    def read(self, path):
        return self.run(f"cat {shlex.quote(str(path))}").stdout

    def journal(self, lines=60):
        """Read from the disk, so that a halted host has one too."""
        command = ["journalctl", "--no-pager", f"--lines={lines}", "-D", self._disk / "upper/var/log/journal"]
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout

    def start(self, wait_for_ssh=True):
        assert not self._keeper, f"{self.name} is running already"
        if not self._disk.exists():
            self._install()
        groups = new_groups()
        for group in groups:
            self._held.callback(until, lambda group=group: remove_group(group), f"{group} to empty")
        joining = "".join(f"echo 0 >{group}/cgroup.procs\n" for group in groups)
        flags = [f"--machine=host-{self._number}"]
        for inside, outside in self._binds.items():
            escaped = (str(path).replace("\\", "\\\\").replace(":", "\\:") for path in (outside, inside))
            flags.append("--bind=" + ":".join(escaped))
        with (self._disk / "console.log").open("w") as console, self._plug_in().inside():
            self._keeper = subprocess.Popen(
                [
                    "unshare",
                    "--pid",
                    "--mount-proc",
                    "--kill-child",
                    "sh",
                    "-ec",
                    joining + KEEPER,
                    "sh",
                    *flags,
                ],
                cwd=self._disk,
                env={"PATH": PATH},
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                bufsize=0,
                start_new_session=True,
                umask=0o022,
            )
        self._init = until(self._find_init, f"{self.name}'s systemd")
        until(self._booted, f"{self.name} to boot")
        if wait_for_ssh:
            until(lambda: self.ssh("true").returncode == 0, f"{self.name} to answer ssh")

    def halt(self, orderly=True):
        """Without `orderly`, no process gets a warning."""
        self._init = None
        with self._held:
            if self._keeper:
                try:
                    # Leaving the block closes the keeper's input, and waits for its end.
                    with self._keeper:
                        if orderly:
                            self._shut_down()
                finally:
                    self._keeper = None

    def _shut_down(self):
        with suppress(BrokenPipeError):
            self._keeper.stdin.write(b"\n")
        self._keeper.wait(timeout=120)

    def reboot(self):
        self.halt()
        self.start()

    def rebuild(self):
        """A bare machine again, with the same name and address but a new host key and machine id."""
        self.halt(orderly=False)
        shutil.rmtree(self._disk)
        self.start()

    def _own_files(self):
        return {
            "etc/hostname": self.hostname,
            "etc/hosts": f"127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {self.hostname}",
            "etc/machine-id": uuid.uuid4().hex,
            "etc/ssh/sshd_config.d/host-key.conf": "HostKey /etc/ssh/ssh_host_ed25519_key",
            "home/admin/.ssh/authorized_keys": self._lab.identity.with_suffix(".pub").read_text().strip(),
        }

    def _install(self):
        for folder in ("upper", "work", "root"):
            (self._disk / folder).mkdir(parents=True)
        # The mount's options have no room for a comma or a colon in a path.
        (self._disk / "lower").symlink_to(self._lab.root.tree)
        upper = self._disk / "upper"
        for name, text in self._own_files().items():
            (upper / name).parent.mkdir(parents=True, exist_ok=True)
            (upper / name).write_text(text + "\n")
        subprocess.run(["chmod", "-R", "u=rwX,go=rX", upper], check=True)
        subprocess.run(["chown", "-R", "1000:1000", upper / "home/admin"], check=True)
        _new_key(upper / "etc/ssh/ssh_host_ed25519_key")

    def _plug_in(self):
        network, port = Network(), f"port{self._number}"
        self._held.callback(network.close)
        peer = f"name eth0 address {self._mac} netns {network.path}"
        self._lab.switch.ip(f"link add {port} type veth peer {peer}")
        self._held.callback(self._lab.switch.ip, f"link delete {port}")
        self._lab.switch.ip(f"link set {port} master switch up")
        network.ip(*addressing("eth0", self))
        return network

    def _check_alive(self):
        assert self._keeper.poll() is None, (
            f"{self.name} stopped:\n{(self._disk / 'console.log').read_text()}"
        )

    def _find_init(self):
        self._check_alive()
        with suppress(psutil.NoSuchProcess):
            found = psutil.Process(self._keeper.pid).children(recursive=True)
            return next((process for process in found if process.name() == "systemd"), None)

    def _booted(self):
        self._check_alive()
        return self.run("systemctl is-system-running --wait", check=False).stdout.strip() in (
            "running",
            "degraded",
        )


def addressing(device, holder):
    return (
        f"address add {holder.address}/24 dev {device}",
        f"address add {holder.address6}/64 dev {device} nodad",
        f"link set {device} up",
    )


class Lab:
    """Hosts on a switch of their own. Every lab has the same addresses, and none can reach another."""

    address = "10.77.0.1"
    address6 = "fd77::1"
    open: ClassVar[list["Lab"]] = []
    """For the report of a failed test, whichever fixture made them."""
    system = host_root.DEBIAN_12
    """What the hosts boot. The `hosts_root` fixture changes it for a test file's second run."""
    kind = Host

    def __init__(self, folder, *, in_memory=True):
        self._in_memory = in_memory
        self.folder = Path(folder).absolute() / "lab"
        self.identity = self.folder / "identity"
        self.root = host_root.prepare(self.system)
        self.exporter_deb = self.root.exporter_deb
        self.hosts = []

    def __enter__(self):
        remove_abandoned_groups()
        with ExitStack() as held:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(mode=0o700, parents=True)
            held.callback(shutil.rmtree, self.folder)
            self.disks = held.enter_context(roomy_folder(self.folder, in_memory=self._in_memory))
            _new_key(self.identity)
            self.switch = Network()
            held.callback(self.switch.close)
            self.switch.ip(
                "link add switch address 02:77:00:00:00:01 type bridge", *addressing("switch", self)
            )
            Lab.open.append(self)
            held.callback(Lab.open.remove, self)
            self._held = held.pop_all()
        return self

    def __exit__(self, *failure):
        self._held.close()

    def boot(self, *names, hostname=None, binds=None, kind=None):
        """Returns a list of hosts, once each answers ssh. `binds` maps their paths to this machine's."""
        first = 11 + len(self.hosts)
        kind = kind or self.kind
        hosts = [kind(self, name, n, hostname or name, binds or {}) for n, name in enumerate(names, first)]
        self.hosts += hosts
        for host in hosts:
            self._held.callback(host.halt, orderly=False)
        _side_by_side(kind.start, hosts)
        return hosts

    def inside(self):
        """Puts the calling thread, with the sockets, threads and processes that it makes, on the switch."""
        return self.switch.inside()
