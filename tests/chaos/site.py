"""What the faults are done to: four GPU machines with Slurm, two servers, PostgreSQL, Temporal and a gateway."""

import ctypes
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from llmgw.artifacts import bundle, conda
from llmgw.artifacts.cache import Cache
from llmgw.server.embedded import process as temporal
from tests.artifacts.models import save_gguf
from tests.support import debian, nvidia, postgres
from tests.support.clocks import WrongClock
from tests.support.cluster import LLMGW, PLAIN_HTTP, answers
from tests.support.hosts import Host, Lab, _side_by_side
from tests.support.postgres import Postgres
from tests.support.servers import Servers
from tests.support.temporal import Temporal
from tests.support.waiting import until

RACKS = {"g1": "r1", "g2": "r1", "g3": "r2", "g4": "r2"}
CONTROLLER = "g1"
GPUS = 2
DISK = "size=8g"
ENGINE = "/usr/local/bin/llama-server"
GATEWAY_GROUP = 4242
"""The gateway's packets are told from the servers' by it."""
SERVED = {"chat": 2, "batch": 2}
"""With one rack held, they fill the other."""
TIMINGS = {
    "unreachable_after": "5s",
    "lost_after": "10s",
    "engine_stall": "8s",
    "engine_backoff": "0.5s",
    "replica_retry": "2s",
    "finish_streams": "15s",
}
GATEWAY = {"idle_timeout": "4s", "first_token_timeout": "4s"}
# A host's /dev is new at each boot.
DEVICES = f"""[Unit]
Before=slurmd.service llmgw-agent.service
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -c 'for n in $$(seq 0 {GPUS - 1}); do mknod /dev/nvidia$$n c 195 $$n; done'
[Install]
WantedBy=multi-user.target
"""
_CLONE_NEWNS = 0x20000
_GRPC_FORKS = "GRPC_ENABLE_FORK_SUPPORT"


class Away(Exception):
    """No server took the request."""


def keep_mounts_private():
    """The hosts' disks then end with this process, however it ends. Call it before any thread starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    subprocess.run(["mount", "--make-rslave", "/"], check=True)


def start_server(server, clock=None):
    """As its unit would: again when it ends for want of the store, which another fault may have taken.

    It gets a session of its own. The kernel shares the CPU by session, and the hosts have dozens.
    """

    def spawn():
        server.spawn(
            "server", "server", "run", program=["setsid", *(clock.program(LLMGW) if clock else LLMGW)]
        )

    def serves():
        if server.processes["server"].poll() is not None:
            said = server.output("server")
            assert said.splitlines()[-1].startswith("llmgw: cannot use the store"), said
            spawn()
        return answers(server.admin_url)

    spawn()
    until(serves, "the server", 300)


class Machine(Host):
    """A test host whose whole disk is a file system of its own, so that filling it harms nothing else."""

    def __init__(self, lab, name, number):
        super().__init__(lab, name, number, name, {})
        self.switching = threading.RLock()
        """Both a fault and the host's own reboot switch it off and on."""
        self.port, self.disk, self.files = f"port{number}", self._disk, self._disk / "upper"

    @contextmanager
    def built(self):
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", DISK, "tmpfs", self.disk], check=True)
        try:
            self._install()
            yield self
        finally:
            self.halt(orderly=False)
            subprocess.run(["umount", "--lazy", self.disk], check=True)

    def start(self, wait_for_ssh=True):
        with self.switching:
            super().start(wait_for_ssh)

    def halt(self, orderly=True):
        with self.switching:
            super().halt(orderly)

    @property
    def proc(self):
        """Its own /proc, or None while it is off."""
        init = self._init
        return init and f"/proc/{init.pid}/root/proc"

    def equip(self):
        self.start()
        self.write("/usr/bin/nvidia-smi", nvidia.script(nvidia.gpus(GPUS, machine=self._number)), 0o755)
        source = Path(__file__).with_name("engine.py").read_text()
        # `node add` tries the engine before the release has its name `current`.
        self.write("/usr/local/lib/engine.py", source)
        start = 'for python in /opt/llmgw/releases/*/bin/python3; do exec "$python" -IS {} "$@"; done'
        self.write(ENGINE, f"#!/bin/sh\n{start.format('/usr/local/lib/engine.py')}\n", 0o755)
        self.write("/etc/systemd/system/gpus.service", DEVICES)
        self.run("systemctl enable --now gpus")


class Site:
    def __init__(self, folder, cache):
        self.folder, self._cache = Path(folder), cache
        self._answering = 0
        self.version = 0

    def __enter__(self):
        # This process forks from many threads, and only ever to exec. gRPC's handlers have nothing to do there.
        os.environ[_GRPC_FORKS] = "0"
        debian.install("nftables", unless=lambda: shutil.which("nft"))
        # Now, while there is still a route out.
        WrongClock(self.folder / "clock")
        postgres.programs()
        cache = Cache(self._cache)
        temporal.fetch(cache, lambda _: None)
        bundle.build(cache, conda.host_platform(), lambda _: None)
        with ExitStack() as held:
            self.lab = lab = held.enter_context(Lab(self.folder))
            self.hosts = {
                name: held.enter_context(Machine(lab, name, number).built())
                for number, name in enumerate(RACKS, 11)
            }
            held.callback(self._keep_journals)
            with ThreadPoolExecutor() as pool:
                booting = pool.map(Machine.equip, self.hosts.values())
                # From here on, every thread and process is on the lab's switch, which has no route out.
                held.enter_context(self._control_plane())
                list(booting)
            self._populate()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    @contextmanager
    def _control_plane(self):
        with ExitStack() as held:
            held.enter_context(self.lab.inside())
            self.postgres = held.enter_context(Postgres())
            folder = self.lab.disks / "temporal"
            self.temporal = held.enter_context(Temporal(folder, self._cache, own_session=True))
            held.callback(shutil.copy, folder / "log", self.folder / "temporal.log")
            self.servers = Servers(
                self.folder,
                self._cache,
                self.postgres.database(),
                self.temporal.settings,
                host=self.lab.address,
                timings=TIMINGS,
                gateway=GATEWAY,
            ).each
            held.callback(self._stop_servers)
            self.first = first = self.servers[0]
            for server in self.servers:
                (server.folder / "home").mkdir()
                del server.env[_GRPC_FORKS]
                server.env |= {"HOME": str(server.folder / "home"), "SSH_AUTH_SOCK": "", "SUDO_USER": ""}
            _side_by_side(start_server, self.servers)
            in_group = ["setsid", "setpriv", f"--regid={GATEWAY_GROUP}", "--clear-groups", *LLMGW]
            first.spawn("gateway", "gateway", "run", program=in_group)
            token = (first.folder / "admin.token").read_text().strip()
            self._http = held.enter_context(
                httpx.Client(headers={"authorization": f"Bearer {token}"}, **PLAIN_HTTP)
            )
            yield

    def _populate(self):
        first = self.first
        for name, rack in RACKS.items():
            self.command(f"/nodes/{name}/labels", {"set": {"llmgw.io/rack": rack}})
        flags = ["--identity", self.lab.identity, "--no-node-exporter", "--llamacpp-bin", ENGINE]
        flags += ["--server", ",".join(server.agent_api for server in self.servers)]
        first.run("node", "add", *flags, *(f"admin@{host.address}" for host in self.hosts.values()))
        save_gguf(self.folder / "model.gguf")
        self.command("/slurm/enable", {"controller": CONTROLLER, "all_nodes": True})
        self.key = self.command("/keys", {"name": "load"})["key"]
        models = [self.model("chat"), self.model("batch"), self.model("bait")]
        self.command("/apply", {"models": models})
        until(lambda: self.command("/operations/slurm")["state"] == "done", "Slurm", 400)

    def model(self, name):
        """`chat` may preempt `batch`. `bait` wants only nodes that it must not get."""
        profile = {"gpus": 1, "args": ["--seed", str(self.version)] if name == "chat" else []}
        return {
            "name": name,
            "source": f"file:{self.folder / 'model.gguf'}",
            "context": 256,
            "replicas": SERVED.get(name, 0),
            "priority": {"chat": 2, "batch": 1, "bait": 0}[name],
            "slots": 16,
            "profiles": [profile | ({"selector": {"bait": "here"}} if name == "bait" else {})],
        }

    def ask(self, path, body=None, patience=4.0, method=None):
        """Tries each server once, as an operator with two addresses would. A body makes it a POST."""
        for turn in range(len(self.servers)):
            number = (self._answering + turn) % len(self.servers)
            url = f"{self.servers[number].admin_url}/api/v1{path}"
            try:
                answer = self._http.request(
                    method or ("GET" if body is None else "POST"), url, json=body, timeout=patience
                )
            except httpx.TransportError:
                continue
            if answer.status_code < 500:
                assert answer.is_success, f"{path} {body}: {answer.text}"
                self._answering = number
                return answer.json()
        raise Away(path)

    def command(self, path, body=None, method=None):
        """For a cluster with no fault in it. It may still hold connections to a PostgreSQL that was killed."""

        def answered():
            try:
                return [self.ask(path, body, patience=90, method=method)]
            except Away:
                return None

        return until(answered, f"a server to take {path}")[0]

    def _keep_journals(self):
        for name, host in self.hosts.items():
            (self.folder / f"{name}.journal").write_text(host.journal(100_000))

    def _stop_servers(self):
        for server in self.servers:
            for name in list(server.processes):
                server.kill(name)
