"""The clients' tests, by the models that they need."""

import pytest

from tests.clients.coding_agents import ClaudeCode, ClaudeCodeTitle, Codex, CodexOverflow
from tests.clients.frameworks import AgentsSdk, LangChainChat, LangChainEmbeddings, VercelAiSdk
from tests.clients.limits import Overflows, Tasks
from tests.clients.official import AnthropicClient, OpenAiChat, OpenAiResponses
from tests.clients.open_webui import OpenWebUi, OpenWebUiDocuments
from tests.clients.prompts import LateInstructions, TokenCounts
from tests.clients.schema import ResponsesSchema
from tests.clients.structured import StructuredOutput

_ENGINES = [
    pytest.param("vllm", marks=pytest.mark.vllm),
    pytest.param("sglang", marks=[pytest.mark.sglang, pytest.mark.long]),
]
on_each_engine = pytest.mark.parametrize("engine", _ENGINES, indirect=True, scope="module")


@pytest.mark.usefixtures("coder")
class WithCoder(
    OpenAiChat,
    OpenAiResponses,
    AnthropicClient,
    ResponsesSchema,
    LateInstructions,
    TokenCounts,
    LangChainChat,
    AgentsSdk,
    VercelAiSdk,
    ClaudeCode,
    Codex,
    OpenWebUi,
):
    """The tests that need the fixture `coder` to serve the model of that name."""


class WithSmallModels(
    StructuredOutput,
    Overflows,
    Tasks,
    LangChainEmbeddings,
    ClaudeCodeTitle,
    CodexOverflow,
    OpenWebUiDocuments,
):
    """The tests that need the models in `small_models`."""
