"""A server and a gateway on a lab's switch, with no route out, and the command that adds its hosts."""

import os
from contextlib import contextmanager

from llmgw.artifacts import bundle, conda
from llmgw.artifacts.cache import Cache
from llmgw.engines.llamacpp import builds as llamacpp
from llmgw.server.embedded import process as temporal
from tests.support.cluster import QUICK_CHAT, Cluster, gguf_of
from tests.support.waiting import until


def prefetch(cache_root):
    cache, platform = Cache(cache_root), conda.host_platform()
    temporal.fetch(cache, lambda _: None)
    conda.fetch(cache, [llamacpp.packages(llamacpp.DEFAULT_VERSION, "cpu").spec], platform, lambda _: None)
    bundle.build(cache, platform, lambda _: None)
    gguf_of(cache_root, QUICK_CHAT)


class Room(Cluster):
    def __init__(self, lab, cache, **settings):
        self.lab = lab
        # The server's own home, so that it reads nobody's real ssh configuration.
        self.ssh_dir = lab.folder.parent / "home" / ".ssh"
        self.ssh_dir.mkdir(parents=True)
        env = {"HOME": str(self.ssh_dir.parent), "SSH_AUTH_SOCK": "", "SUDO_USER": "", "SUDO_UID": ""}
        super().__init__(lab.folder.parent / "head", cache, env=env, host="0.0.0.0", **settings)

    def add_command(self, *arguments):
        """Hosts stand for `admin@` their address."""
        given = [f"admin@{each.address}" if hasattr(each, "address") else str(each) for each in arguments]
        return ["node", "add", "--identity", os.fspath(self.lab.identity), *given]

    def add(self, *arguments, **more):
        return self.run(*self.add_command(*arguments), **more)


@contextmanager
def room_in(lab, cache, **settings):
    prefetch(cache)
    with lab.inside(), Room(lab, cache, **settings) as room:
        room.start(nodes=())
        yield room


def use_red_hats_sudo_path(host):
    host.write("/etc/sudoers.d/path", "Defaults secure_path=/sbin:/bin:/usr/sbin:/usr/bin\n", 0o440)


def left_after_uninstall(host):
    until(lambda: host.run("systemctl is-active llmgw-uninstall", check=False).returncode, "the last step")
    return leftovers(host)


def leftovers(host):
    """The files, users, units and processes that are named for llmgw."""
    script = """
        find /etc /opt /usr/bin /usr/local /var/lib /var/cache /var/spool \\
            -path '*llmgw*' -prune -exec find {} -maxdepth 1 ';'
        grep -H llmgw /etc/passwd /etc/shadow /etc/group /etc/gshadow
        systemctl list-units --all --no-legend 'llmgw*'
        pgrep -af '[/]opt/llmgw|[l]lama-server'
    """
    return sorted(host.run("sh", input=script, check=False).stdout.splitlines())
