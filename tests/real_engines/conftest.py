import anthropic
import pytest

from tests.support.real_engines import ENGINES
from tests.support.real_engines.node import cluster_with
from tests.support.waiting import until


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(engine, tmp_path_factory):
    """An engine is slow to start, so the tests of a file share a cluster and its models."""
    with cluster_with(engine, tmp_path_factory.mktemp(engine)) as cluster:
        yield cluster


class Caller:
    """The official clients, with a key of their own."""

    def __init__(self, cluster, name):
        self._cluster, self._name = cluster, name
        key = cluster.admin.post("/keys", {"name": name})["key"]
        self.openai = cluster.client(key)
        self.anthropic = anthropic.Anthropic(
            base_url=cluster.url.removesuffix("/v1"),
            api_key=key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def usage(self, requests):
        """The prompt and completion tokens that llmgw has recorded, once it has recorded that many requests."""

        def recorded():
            rows = [row for row in self._cluster.get("/usage") if row["key"] == self._name]
            return sum(row["requests"] for row in rows) >= requests and rows

        rows = until(recorded, "the usage")
        return sum(row["prompt_tokens"] for row in rows), sum(row["completion_tokens"] for row in rows)


@pytest.fixture
def caller(cluster):
    return Caller(cluster, f"caller-{len(cluster.get('/keys'))}")
