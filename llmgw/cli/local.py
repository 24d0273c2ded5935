"""A whole cluster on this machine, for `llmgw up`."""

import json
import os
import shlex
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar

from llmgw.agent import engine_user
from llmgw.agent.ledger import LEDGER_FILE
from llmgw.agent.runners import Runners
from llmgw.artifacts.cache import Cache, default_root
from llmgw.cli.client import Admin, connect
from llmgw.cli.config import read_file, remember_up
from llmgw.cli.follow import follow, refuse_failed, transfers
from llmgw.cli.local_config import LISTENERS, flag_of, settle
from llmgw.cli.node import issue_into
from llmgw.cli.output import say, show
from llmgw.cli.supervisor import Supervisor
from llmgw.config import yamlfile
from llmgw.config.server import ServerConfig
from llmgw.host.network import listen_on, own_listener
from llmgw.proto.actions.access import CREATE_SIGN_IN_LINK
from llmgw.proto.actions.keys import CREATE_KEY, REVOKE_KEY
from llmgw.proto.actions.models import APPLY, SCALE
from llmgw.proto.address import Address
from llmgw.proto.agent_config import AgentConfig
from llmgw.server.embedded import process as temporal
from llmgw.util.errors import BadInput, Refused, Unavailable
from llmgw.util.files import daemon_lock, in_use, private_dir, write_atomic

T = TypeVar("T")

MODEL = {"name": "chat", "source": "hf:HuggingFaceTB/SmolLM2-135M-Instruct"}
KEY_NAME = "up"
PATIENCE = 120.0


def run(folder: Path, nodes: int, flags: dict[str, str], *, with_model: bool, plain: bool) -> None:
    if with_model and not nodes:
        raise BadInput("the model needs a node to run on; add --no-model, or raise --nodes")
    file, lock = folder / "server.yaml", folder / "up.lock"
    running = (
        f"`llmgw up` already runs in {folder}; use that one, stop it with Ctrl-C, or choose another --dir"
    )
    # Everything that can be refused is, before anything is written.
    if in_use(lock):
        raise Refused(running)
    config, content = settle(file, flags)
    if in_use(config.server_lock):
        raise Refused(f"a server already runs on {config.state_dir}; stop it, or choose another --dir")
    for listener in [listen_on(Address.parse(getattr(config, key)), flag_of(key)) for key in LISTENERS]:
        listener.close()
    private_dir(folder)
    with daemon_lock(lock, running):
        if not file.exists() or file.read_bytes() != content:
            write_atomic(file, content)
        remember_up(file)
        cluster = _Local(folder, config, plain)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            # Under nohup, SIGHUP stays ignored. SIGINT never does, though a shell's `&` hands it over so.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                cluster.start(nodes, with_model)
                while True:
                    cluster.supervisor.check()
                    time.sleep(0.5)
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
            cluster.stop()
    say(f"Stopped. The state is kept in {folder}")


class _Local:
    """Starts and stops the server, gateway and agents of a cluster on this machine."""

    def __init__(self, folder: Path, config: ServerConfig, plain: bool) -> None:
        self._folder = folder
        self._file = folder / "server.yaml"
        self._config = config
        self._plain = plain
        self._gateway = Address.parse(config.listen).dialable()
        self._tls = config.gateway_is_https
        self._cache = Cache(default_root(config.cache_dir))
        self.supervisor = Supervisor(folder / "logs")

    def start(self, nodes: int, with_model: bool) -> None:
        began = time.time()
        say(f"Starting a cluster in {self._folder}")
        with transfers("Temporal", plain=self._plain) as tell:
            temporal.fetch(self._cache, tell)
        temporal.choose_mode(loopback_accepted=self._config.temporal_on_loopback)
        if os.geteuid() == 0 and not temporal.can_isolate():
            # With no namespace, no other user gets past this cluster's private folder to the engines' files.
            os.environ[engine_user.VARIABLE] = "root"
            say("Warning: this machine allows no namespace, so engines run as root")
        self.supervisor.start("server", "server", "run", "--config", self._file)
        admin = self._until("the server", self._admin)
        names = [f"local-{number}" for number in range(1, nodes + 1)]
        names += self._still_needed(admin, names)
        for name in names:
            self.supervisor.start(name, "agent", "run", "--config", self._node(admin, name))
        self.supervisor.start("gateway", "gateway", "run", "--config", self._file)
        key = self._key(admin)
        self._until(
            "the nodes", lambda: {n["id"] for n in admin.get("/nodes") if n["seen_at"] > began} >= {*names}
        )
        self._until("the gateway", lambda: self._ask(key, "/v1/models"))
        serves = with_model and self._serve_model(admin)
        self._greet(admin, key, serves)

    def stop(self) -> None:
        self.supervisor.stop()
        # Runners outlive their agents by design, so they are stopped here. Those of an earlier, larger
        # `up` that was killed are too.
        for ledger in self._folder.glob(f"nodes/*/{LEDGER_FILE}"):
            if not in_use(ledger.parent / "agent.lock"):
                Runners(ledger.parent).halt_all()

    def _until(self, what: str, condition: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + PATIENCE
        while True:
            self.supervisor.check()
            with suppress(Unavailable):
                if value := condition():
                    return value
            if time.monotonic() > deadline:
                raise Refused(f"{what} did not come up; the logs are in {self._folder / 'logs'}")
            time.sleep(0.05)

    def _admin(self) -> Admin | None:
        token = self._config.admin_token_file
        if not token.exists():
            return None
        # Named in full, so that LLMGW_ADMIN and LLMGW_ADMIN_TOKEN cannot point `up` at another cluster.
        admin = connect(self._file, self._config.admin_listen, token)
        admin.flags = ["--config", str(self._file)]
        admin.get("/keys")
        return admin

    def _still_needed(self, admin: Admin, names: list[str]) -> list[str]:
        """Nodes of an earlier, larger `up` that hold replicas. Those can neither serve nor stop without them."""
        spare = {
            file.parent.name
            for file in self._folder.glob("nodes/local-*/agent.yaml")
            if file.parent.name not in names and not in_use(file.parent / "agent.lock")
        }
        needed = [node["id"] for node in admin.get("/nodes") if node["id"] in spare and node["replicas"]]
        if needed:
            say(f"Also starting {', '.join(needed)}, where an earlier `up` placed replicas")
        return needed

    def _node(self, admin: Admin, name: str) -> Path:
        file, agent_api = self._folder / "nodes" / name / "agent.yaml", self._config.local_agent_api
        if not file.exists():
            # Sharing the server's cache saves each node a copy of every package and model.
            cache = str(self._cache.root.absolute())
            return issue_into(admin, name, file.parent, [agent_api], cache_dir=cache, node_exporter=False)
        settings = read_file(file, AgentConfig)
        if settings.servers != [agent_api]:
            moved = settings.model_dump(mode="json", exclude_unset=True) | {"servers": [agent_api]}
            write_atomic(file, yamlfile.dump(moved))
        if name not in {node["id"] for node in admin.get("/nodes")}:
            # `node remove` has revoked its certificate.
            issue_into(admin, name, file.parent, [agent_api])
        return file

    def _key(self, admin: Admin) -> str:
        """The store has only digests, so the key is kept here: programs that use it outlive a restart."""
        file = self._folder / "api.key"
        key = file.read_text().strip() if file.exists() else ""
        for listed in admin.get("/keys"):
            if (listed["name"], listed["account"], listed["revoked_at"]) == (KEY_NAME, None, None):
                if key.startswith(listed["prefix"]):
                    return key
                admin.perform(REVOKE_KEY, REVOKE_KEY.parse({"name": KEY_NAME}))
        key = admin.perform(CREATE_KEY, CREATE_KEY.parse({"name": KEY_NAME})).result.key
        write_atomic(file, key + "\n")
        return key

    def _ask(self, key: str, path: str) -> bool:
        connection = own_listener(self._gateway, self._tls, 10)
        try:
            connection.request("GET", path, headers={"Authorization": f"Bearer {key}"})
            return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
        finally:
            connection.close()

    def _serve_model(self, admin: Admin) -> bool:
        """A `chat` that the operator has changed is left as it is, and its failure does not stop the cluster."""
        name = MODEL["name"]
        earlier = next(
            (m for m in admin.get("/models") if m["name"] == name and m["state"] != "deleting"), None
        )
        if earlier is None:
            admin.perform(APPLY, APPLY.parse({"models": [MODEL]}))
        elif earlier["state"] == "failed":
            admin.perform(SCALE, SCALE.parse({"model": name, "replicas": earlier["replicas"]}))
        views = follow(
            admin, [f"model/{name}"], plain=self._plain, check=self.supervisor.check, goes_on=False
        )
        if earlier is None:
            refuse_failed(views)
        elif views[0]["state"] == "failed":
            say(f"{name} does not serve in full: {views[0]['step']}")
        return any(m["name"] == name and (m["serving"] or m["endpoints"]) for m in admin.get("/models"))

    def _greet(self, admin: Admin, key: str, serves: bool) -> None:
        link = admin.base_url + admin.perform(CREATE_SIGN_IN_LINK, CREATE_SIGN_IN_LINK.parse({})).result.path
        scheme = "https" if self._tls else "http"
        url = f"{scheme}://{self._gateway}/v1/{'chat/completions' if serves else 'models'}"
        curl = ["curl", "-N", url, "-H", f"Authorization: Bearer {key}"]
        if self._config.gateway.tls == "cluster":
            curl += ["--cacert", str(self._config.authority_certificate)]
        if serves:
            question = {"role": "user", "content": "What is a GPU?"}
            body = json.dumps({"model": "chat", "stream": True, "max_tokens": 64, "messages": [question]})
            curl += ["-H", "Content-Type: application/json", "-d", body]
        show(f"\nllmgw is up. Try it:\n\n{shlex.join(curl)}\n\nThe dashboard (the link works once): {link}")
        hint = (
            "`llmgw ctl replicas` shows what runs"
            if serves
            else "`llmgw ctl apply -f models.yaml` adds models"
        )
        show(f"In another terminal, {hint}. Ctrl-C stops the cluster.")
