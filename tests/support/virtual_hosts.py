"""Test hosts with a kernel of their own, for cgroups, NFS and reboots. They are emulated, and so ten times as slow."""

import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress

from tests.support import debian, host_root
from tests.support.hosts import PATH, Host, Lab, addressing
from tests.support.waiting import until

QEMU = "qemu-system-x86_64"
BOOT_SECONDS = 900

# As for a container, the end of its input cuts the power.
KEEPER = """
exec 3<&0
"$@" </dev/null &
machine=$!
{ cat; kill -KILL $machine; } <&3 &
wait $machine
"""
# In a mount namespace of its own. The arguments are the disk, and then pairs of folders: outside and inside.
MAKE_DISK = """
mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work root
disk=$1
shift
while [ $# != 0 ]; do
    mkdir -p "root/$2"
    mount --bind "$1" "root/$2"
    shift 2
done
mke2fs -q -t ext4 -d root "$disk" 8G
"""
NETWORK_UNIT = """[Unit]
Before=network.target network-online.target
Wants=network.target
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=modprobe virtio_net
ExecStart=ip -batch /etc/addresses
"""


def obstacle():
    """Why this machine cannot run virtual hosts, or None."""
    if platform.machine() != "x86_64":
        return "virtual test hosts need x86-64"
    if not os.access("/dev/net/tun", os.W_OK):
        return "virtual test hosts need /dev/net/tun"
    return host_root.obstacle()


class VirtualHost(Host):
    """`run` goes through sshd, and the folders in `binds` are copied, once. It may reboot by itself."""

    @property
    def _image(self):
        # Not in memory, since it holds a whole system.
        return self._lab.folder / f"host-{self._number}.ext4"

    def _as_root(self, *words):
        # One connection for all commands, since a login takes seconds.
        options = [f"ControlPath=master-{self._number}", "ControlMaster=auto", "ControlPersist=60"]
        options += ["ConnectTimeout=60", "ServerAliveInterval=10", "ServerAliveCountMax=12"]
        return [*self._ssh_command(*options), f"root@{self.address}", *words]

    def _execute(self, script, **how):
        command = self._as_root(shlex.join(["env", f"PATH={PATH}", "LANG=C.UTF-8", "bash", "-c", script]))
        with self._lab.inside():
            return subprocess.run(command, cwd=self._lab.folder, **how)

    def journal(self, lines=60):
        """The console, if the host does not answer."""
        with suppress(AssertionError, subprocess.TimeoutExpired):
            return self.run(f"journalctl --no-pager --lines={lines}", timeout=60).stdout
        return "\n".join((self._disk / "console.log").read_text(errors="replace").splitlines()[-lines:])

    def boot_id(self):
        """None while it does not answer."""
        self._check_alive()
        return self.run("cat /proc/sys/kernel/random/boot_id", check=False).stdout.strip() or None

    def start(self):
        assert not self._keeper, f"{self.name} is running already"
        if not self._disk.exists():
            self._install()
        port = f"port{self._number}"
        self._lab.switch.ip(f"tuntap add {port} mode tap", f"link set {port} master switch up")
        self._held.callback(self._lab.switch.ip, f"link delete {port}")
        self._held.callback(self._hang_up)
        with (self._disk / "console.log").open("w") as console, self._lab.inside():
            self._keeper = subprocess.Popen(
                ["unshare", "--pid", "--kill-child", "sh", "-c", KEEPER, "sh", *self._qemu(port)],
                cwd=self._lab.folder,
                stdin=subprocess.PIPE,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )
        self.await_boot()

    def _qemu(self, port):
        boot = self._lab.root.tree / "boot"
        (kernel,), (initrd,) = boot.glob("vmlinuz-*"), boot.glob("initrd.img-*")
        # Without the longer limit, systemd gives up on services while the real machine is busy.
        line = "root=/dev/vda rootfstype=ext4 rw console=ttyS0 net.ifnames=0 mitigations=off quiet"
        line += " systemd.default_timeout_start_sec=600 systemd.default_device_timeout_sec=600"
        return [
            *(QEMU, "-accel", "tcg", "-cpu", "Nehalem", "-m", "2G"),
            *("-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-kernel", kernel, "-initrd", initrd, "-append", line),
            *("-drive", f"file={self._image.name},format=raw,if=virtio,cache=unsafe"),
            *("-netdev", f"tap,id=lab,ifname={port},script=no,downscript=no"),
            *("-device", f"virtio-net-pci,netdev=lab,mac={self._mac},romfile="),
            *("-device", "virtio-rng-pci"),
        ]

    def await_boot(self, after=None):
        """`after` is the `boot_id` that the host had before something rebooted it."""
        until(lambda: self.boot_id() not in (None, after), f"{self.name} to answer", BOOT_SECONDS)
        until(self._booted, f"{self.name} to boot", BOOT_SECONDS)

    def _hang_up(self):
        subprocess.run(self._as_root("-O", "exit"), cwd=self._lab.folder, capture_output=True)

    def _shut_down(self):
        self.run("systemctl poweroff", check=False)
        self._keeper.wait(timeout=BOOT_SECONDS)

    def reboot(self):
        before = self.boot_id()
        self.run("systemctl reboot", check=False)
        self.await_boot(after=before)

    def _own_files(self):
        wanted = "[Unit]\nWants=addresses.service"
        return super()._own_files() | {
            "etc/addresses": "\n".join(addressing("eth0", self)),
            "etc/systemd/system/addresses.service": NETWORK_UNIT,
            "etc/systemd/system/multi-user.target.d/addresses.conf": wanted,
            "root/.ssh/authorized_keys": self._lab.identity.with_suffix(".pub").read_text().strip(),
        }

    def _install(self):
        super()._install()
        self._image.unlink(missing_ok=True)
        folders = [path for inside, outside in self._binds.items() for path in (outside, inside)]
        command = ["unshare", "--mount", "sh", "-ec", MAKE_DISK, "sh", self._image, *folders]
        done = subprocess.run(command, cwd=self._disk, env={"PATH": PATH}, capture_output=True, umask=0o022)
        assert done.returncode == 0, f"could not make {self.name}'s disk: {done.stderr.decode()}"


class VirtualLab(Lab):
    """A lab whose hosts are virtual machines, unless `boot` is given `kind=Host`."""

    system = host_root.DEBIAN_13_FULL
    kind = VirtualHost

    def __enter__(self):
        tools = (QEMU, "mke2fs")
        debian.install("qemu-system-x86", "e2fsprogs", unless=lambda: all(map(shutil.which, tools)))
        return super().__enter__()
