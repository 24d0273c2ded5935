"""Real clusters for tests: the same commands that an operator runs, as processes on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import openai
import psutil

from llmgw.agent.runners import Runners
from llmgw.artifacts import weights
from llmgw.artifacts.cache import Cache
from llmgw.cli.client import connect
from llmgw.config import yamlfile
from llmgw.util.errors import Unavailable
from tests.support.waiting import until

LLMGW = [sys.executable, "-m", "llmgw"]
CHAT = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK_CHAT = f"{CHAT}:Q8_0"
EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
# Several engines share this machine's few cores, and threads that spin on each other's cores crawl.
ONE_THREAD = [{"args": ["--threads", "1"]}]
# A node with stand-in GPUs would otherwise be sent gigabytes that it cannot run.
NO_CUDA = {"llamacpp": {"build": "cpu"}, "vllm": {"build": "none"}, "sglang": {"build": "none"}}
# Left to itself, httpx spends 30 ms on loading authorities for each client.
PLAIN_HTTP = {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
_reserved = []


def free_port():
    """Below the range that the kernel hands out, so that no outgoing connection takes it in the meantime."""
    for port in range(20000, 32768):
        # A socket named after the port reserves it against other test processes, for as long as this one lives.
        _reserved.append(mark := socket.socket(socket.AF_UNIX))
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            mark.bind(f"\0llmgw-test-port-{port}")
            return port
        _reserved.pop().close()
    raise AssertionError("no free port")


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", **PLAIN_HTTP).status_code == 200


def forks_of(process):
    with suppress(psutil.NoSuchProcess):
        if process.poll() is None:
            return [each for each in psutil.Process(process.pid).children() if each.cmdline() == process.args]
    return []


def gguf_of(cache_root, source):
    cache = Cache(cache_root)
    served = weights.prepare(cache, weights.pin(cache, source), lambda _: None)
    return cache.path(served.blobs[0].sha256)


def chat_model(name="chat", **more):
    return {"name": name, "source": QUICK_CHAT, "context": 1024, "profiles": ONE_THREAD, **more}


class Cluster:
    def __init__(self, folder, cache, *, env=None, host="127.0.0.1", **settings):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config = self.folder / "server.yaml"
        self.settings = {
            "state_dir": str(self.folder),
            "listen": f"127.0.0.1:{free_port()}",
            "admin_listen": f"127.0.0.1:{free_port()}",
            "agent_listen": f"{host}:{free_port()}",
            "github": f"http://127.0.0.1:{free_port()}",  # Closed, so that no test dials the real one.
            "package_index": f"http://127.0.0.1:{free_port()}",
            "pytorch_index": f"http://127.0.0.1:{free_port()}",
            **settings,
            "engines": NO_CUDA | settings.get("engines", {}),
        }
        self.config.write_text(yamlfile.dump(self.settings))
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("LLMGW_")}
        self.env |= {"LLMGW_CACHE": str(cache), "LLMGW_CONFIG": str(self.config)}
        # A user that exists, so that no test adds one to this machine.
        self.env["LLMGW_ENGINE_USER"] = "nobody"
        self.env |= {"XDG_STATE_HOME": str(self.folder / "xdg"), **(env or {})}
        self.cache = Path(cache)
        self.admin_url = f"http://{self.settings['admin_listen']}"
        self.url = f"http://{self.settings['listen']}/v1"
        self.agent_api = self.settings["agent_listen"]
        self.processes = {}
        self._key = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def run(self, *arguments, status=0, env=None):
        command = [*LLMGW, *map(str, arguments)]
        done = subprocess.run(
            command, env=self.env | (env or {}), capture_output=True, text=True, timeout=400
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def ctl(self, *arguments):
        return json.loads(self.run("ctl", *arguments, "--json").stdout)

    def spawn(self, name, *arguments, program=LLMGW):
        with (self.folder / f"{name}.out").open("ab") as output:
            self.processes[name] = subprocess.Popen(
                [*program, *map(str, arguments)],
                env=self.env,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def output(self, name):
        return (self.folder / f"{name}.out").read_text()

    def kill(self, name, number=signal.SIGKILL):
        process = self.processes.pop(name)
        process.send_signal(number)
        return process.wait(60)

    def _healthy(self, name, url):
        assert self.processes[name].poll() is None, self.output(name)
        return answers(url)

    def start_server(self):
        self.spawn("server", "server", "run")
        until(lambda: self._healthy("server", self.admin_url), "the server", 300)

    def start_gateway(self):
        self.spawn("gateway", "gateway", "run")
        until(lambda: self._healthy("gateway", self.url.removesuffix("/v1")), "the gateway")

    def node_dir(self, name):
        return self.folder / "nodes" / name

    def issue(self, name, *, own_cache=False, **settings):
        self.run("node", "issue", name, "--out", self.node_dir(name))
        settings |= {} if own_cache else {"cache_dir": str(self.cache)}
        if settings:
            with (self.node_dir(name) / "agent.yaml").open("a") as file:
                file.write(yamlfile.dump(settings))

    def start_agent(self, name):
        self.spawn(name, "agent", "run", "--config", self.node_dir(name) / "agent.yaml")

    def start(self, nodes=("n1",), **node_settings):
        self.start_server()
        for name in nodes:
            self.issue(name, **node_settings)
            self.start_agent(name)
        self.start_gateway()
        until(lambda: {node["id"] for node in self.get("/nodes")} >= set(nodes), "the nodes")
        return self

    def up(self, *flags, program=LLMGW):
        """Runs `llmgw up`, and gives the curl line that it prints."""
        (self.folder / "up.out").unlink(missing_ok=True)
        self.spawn("up", "up", "--dir", self.folder, *flags, program=program)

        def greeted():
            assert self.processes["up"].poll() is None, self.output("up")
            return "Ctrl-C stops" in self.output("up")

        until(greeted, "`up`", 500)
        return re.search(r"^curl .*$", self.output("up"), re.MULTILINE)[0]

    def child_of_up(self, *words):
        children = psutil.Process(self.processes["up"].pid).children()
        return next((c for c in children if alive(c.pid) and " ".join(words) in " ".join(c.cmdline())), None)

    @property
    def admin(self):
        return connect(self.config, self.admin_url, self.folder / "admin.token")

    def get(self, path):
        """An empty list while the server is away, so that it can be polled."""
        try:
            return self.admin.get(path)
        except Unavailable:
            return []

    def apply(self, *models, flags=(), status=0):
        file = self.folder / "models.yaml"
        file.write_text(yamlfile.dump({"models": list(models)}))
        return self.run("ctl", "apply", "-f", file, *flags, status=status)

    def node(self, name):
        return next((node for node in self.get("/nodes") if node["id"] == name), {})

    def replicas(self, model="chat", state=None):
        return [r for r in self.get("/replicas") if r["model"] == model and state in (None, r["state"])]

    def engine_pid(self, model="chat"):
        (replica,) = self.replicas(model, "serving")
        return replica["shards"][0]["pid"]

    @property
    def key(self):
        self._key = self._key or self.admin.post("/keys", {"name": "tests"})["key"]
        return self._key

    def client(self, key=None):
        http = openai.DefaultHttpxClient(**PLAIN_HTTP)
        return openai.OpenAI(base_url=self.url, api_key=key or self.key, max_retries=0, http_client=http)

    def stream(self, tokens, model="chat"):
        return self.client().chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "Tell a long story."}],
            max_tokens=tokens,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"ignore_eos": True},
        )

    def answers(self, model="chat"):
        with suppress(openai.APIError):
            return (
                self.client().completions.create(model=model, prompt="Hi", max_tokens=1).usage.prompt_tokens
            )

    def close(self):
        for name in list(self.processes):
            workers = forks_of(self.processes[name])
            self.kill(name, signal.SIGINT if name == "up" else signal.SIGKILL)
            # A killed gateway's workers would finish in their own time, and write to a folder that is being deleted.
            for worker in workers:
                with suppress(psutil.NoSuchProcess):
                    worker.kill()
                until(lambda worker=worker: not alive(worker.pid), "a worker to end")
        for ledger in self.folder.glob("nodes/*/ledger.json"):
            Runners(ledger.parent).halt_all()
        logs = {p.name: p.read_text() for p in [*self.folder.glob("*.out"), *self.folder.glob("logs/*")]}
        for name, text in logs.items():
            print(f"--- {name}\n{text[-4000:]}")
        shutil.rmtree(self.folder / "nodes", ignore_errors=True)
        assert not [name for name, text in logs.items() if "Traceback" in text]


def tokens_in(rest_of_stream):
    """Reads a stream to its end, and gives the number of tokens that the engine says it made."""
    return list(rest_of_stream)[-1].usage.completion_tokens
