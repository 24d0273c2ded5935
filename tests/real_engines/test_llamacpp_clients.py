"""Real clients against the real llama.cpp. test_coding_agent.py and test_serving.py run the same on vLLM."""

import pytest

from tests.clients import small_models, suites
from tests.clients.coder import NAME, write_gguf
from tests.support.cluster import EMBED, ONE_THREAD, Cluster, chat_model
from tests.support.real_engines.node import serve

pytestmark = pytest.mark.real
# If a request lacks the model's one tool, the grammar forces another on it, and it would fill its whole context.
CODER_ARGS = ["--threads", "1", "--n-predict", "200"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("llamacpp"), shared_cache) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module", autouse=True)
def coder(cluster, tmp_path_factory):
    """Serves the small models too, so that all three start side by side."""
    source = f"file:{write_gguf(tmp_path_factory.mktemp('coder'))}"
    serve(
        cluster,
        {"name": NAME, "source": source, "profiles": [{"args": CODER_ARGS}]},
        chat_model(small_models.CHAT, context=small_models.CONTEXT),
        {"name": small_models.EMBED, "source": EMBED, "profiles": ONE_THREAD},
    )
    return NAME


class TestWithCoder(suites.WithCoder):
    """Runs the tests of tools, streams and prompts."""


class TestWithSmallModels(suites.WithSmallModels):
    """Runs the tests of schemas, limits and embeddings."""
