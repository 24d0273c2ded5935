"""A real server and two real gateways. Only the engine is a stand-in, whose answers take 4 tokens."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx

from llmgw.config import yamlfile
from tests.support.cluster import Cluster, answers, free_port
from tests.support.fake_engine import serving_on_loopback
from tests.support.waiting import until

EACH = 4
HELLO = [{"role": "user", "content": "Hi"}]
WORKERS = {"gateway": 1, "edge": 2}
OVERSHOOT = EACH * sum(WORKERS.values())
"""One request for each worker."""


class TwoGateways(Cluster):
    def open(self, engine):
        self.engine, self.http = engine, httpx.Client(trust_env=False, timeout=60)
        self.start_server()
        self.run("server", "issue-gateway", "edge", "--out", self.folder / "edge")
        self.urls = {"gateway": self.url.removesuffix("/v1"), "edge": f"http://127.0.0.1:{free_port()}"}
        settings = {
            "state_dir": str(self.folder / "edge"),
            "listen": self.urls["edge"].removeprefix("http://"),
            "gateway": {"servers": [self.agent_api], "workers": WORKERS["edge"]},
        }
        (self.folder / "edge.yaml").write_text(yamlfile.dump(settings))
        self.apply({"name": "chat", "endpoints": [f"http://127.0.0.1:{engine.server_port}/v1"]})
        self.start_gateways("gateway", "edge")

    def start_gateways(self, *names):
        for name in names:
            config = self.config if name == "gateway" else self.folder / "edge.yaml"
            self.spawn(name, "gateway", "run", "--config", config)
        for name in names:
            until(lambda name=name: answers(self.urls[name]), name)

    def new_key(self, name, **fields):
        return self.admin.post("/keys", {"name": name, **fields})["key"]

    def ask(self, at, key, **fake):
        """On a new connection, so that any worker may get it."""
        body = {"model": "chat", "messages": HELLO, "max_tokens": 3, "fake": fake}
        headers = {"x-api-key": key, "connection": "close"}
        return self.http.post(f"{self.urls[at]}/v1/chat/completions", json=body, headers=headers)

    def spend(self, key, *gateways):
        """A client at each, until it is refused. Gives the tokens that they got, and the refusals."""

        def client(at):
            tokens = 0
            while (answer := self.ask(at, key)).status_code == 200:
                tokens += answer.json()["usage"]["total_tokens"]
                assert tokens < 10_000, "nothing stops it"
            assert (answer.status_code, answer.json()["error"]["code"]) == (429, "insufficient_quota")
            return tokens, answer.json()["error"]["message"]

        with ThreadPoolExecutor(len(gateways)) as pool:
            tokens, refusals = zip(*pool.map(client, gateways), strict=True)
        return sum(tokens), refusals

    def spent(self, name):
        return next((each["spent"] for each in self.get("/budgets") if each["name"] == name), None)


@contextmanager
def two_gateways(folder, cache):
    with serving_on_loopback(folder / "engine") as engine, TwoGateways(folder / "site", cache) as site:
        site.open(engine)
        with closing(site.http):
            yield site
