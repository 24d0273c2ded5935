"""Real clients against the real llama.cpp. test_coding_agent.py and test_serving.py run them on the others."""

import pytest

from tests.clients import small_models, suites
from tests.clients.coder import FORGETFUL, NAME, QUESTION, write_gguf
from tests.clients.prompts import ANSWER, MARKER, SYSTEM
from tests.support.cluster import EMBED, ONE_THREAD, Cluster, chat_model
from tests.support.real_engines.node import serve
from tests.support.real_engines.tool_caller import GREETING, REPORT

pytestmark = pytest.mark.real
# If a request lacks the model's one tool, the grammar forces another on it, and it would fill its whole context.
CODER_ARGS = ["--threads", "1", "--n-predict", "200"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    with Cluster(tmp_path_factory.mktemp("llamacpp"), shared_cache) as cluster:
        yield cluster.start()


@pytest.fixture(scope="module", autouse=True)
def coder(cluster, tmp_path_factory):
    """Serves the small models too, so that all start side by side."""
    source = f"file:{write_gguf(tmp_path_factory.mktemp('coder'))}"
    serve(
        cluster,
        {"name": NAME, "source": source, "profiles": [{"args": CODER_ARGS}]},
        {
            "name": "forgetful",
            "source": source,
            "profiles": [{"args": [*CODER_ARGS, "--chat-template", FORGETFUL]}],
        },
        chat_model(small_models.CHAT, context=small_models.CONTEXT),
        {"name": small_models.EMBED, "source": EMBED, "profiles": ONE_THREAD},
    )
    return NAME


def test_an_instruction_reaches_a_model_whose_template_would_drop_it(caller):
    def ask(*messages):
        return (
            caller.openai.chat.completions.create(model="forgetful", messages=messages)
            .choices[0]
            .message.content
        )

    marker = {"role": "system", "content": MARKER}
    assert ask(SYSTEM, QUESTION, ANSWER, QUESTION) == GREETING
    assert ask(SYSTEM, QUESTION, ANSWER, marker, QUESTION) == ask(SYSTEM, marker, QUESTION) == REPORT


class TestWithCoder(suites.WithCoder):
    """Runs the tests of tools, streams and prompts."""


class TestWithSmallModels(suites.WithSmallModels):
    """Runs the tests of schemas, limits and embeddings."""
