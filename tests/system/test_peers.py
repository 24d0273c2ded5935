"""Real agents get a model's weights from each other."""

import re

import httpx

from tests.artifacts.models import save_gguf
from tests.support.cluster import PLAIN_HTTP
from tests.support.waiting import until


def test_staged_weights_go_from_node_to_node_and_draw_the_replica_there(new_cluster, tmp_path):
    def fetched():
        text = httpx.get(f"{cluster.admin_url}/metrics", **PLAIN_HTTP).text
        found = re.findall(r'^llmgw_fetched_bytes_total\{source="(\w+)"\} (\S+)$', text, re.MULTILINE)
        return {source: float(count) for source, count in found}

    (engine := tmp_path / "llama-server").write_text("#!/bin/sh\necho 'version: 9222 (0)'\n")
    engine.chmod(0o755)
    with save_gguf(tmp_path / "m.gguf").open("ab") as file:
        size = file.tell() + file.write(bytes(5 * 2**20))
    cluster = new_cluster()
    cluster.start_server()
    for name in ("n1", "n2", "n3"):
        labels = {"wanted": "no" if name == "n1" else "yes"}
        cluster.issue(name, own_cache=True, llamacpp_bin=str(engine), labels=labels)
        cluster.start_agent(name)
    until(lambda: len(cluster.get("/nodes")) == 3, "the nodes")
    model = {"name": "m", "source": f"file:{tmp_path}/m.gguf", "replicas": 0}
    profile = {"memory": "64MiB"}
    cluster.apply(model | {"profiles": [profile | {"selector": {"wanted": "yes"}}]}, flags=["--stage"])
    until(lambda: sum(fetched().values()) == 2 * size, "the nodes to say what they have fetched")
    assert fetched()["peer"] > 0
    cluster.apply(model | {"replicas": 1, "profiles": [profile]}, flags=["--no-wait"])
    first = until(lambda: cluster.get("/replicas"), "a replica")[0]
    assert first["shards"][0]["node"] in ("n2", "n3")
