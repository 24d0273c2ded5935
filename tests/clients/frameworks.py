"""LangChain, the OpenAI Agents SDK and the Vercel AI SDK.

The first two take seconds to import, and every run collects this file, so each test imports what it uses.
"""

import openai
import pytest

from tests.clients import vercel
from tests.clients.coder import NAME, QUESTION, weather_tool
from tests.clients.official import whole_and_streamed
from tests.clients.small_models import CHAT, EMBED, TOO_LONG
from tests.support.real_engines.tool_caller import ARGUMENTS, GREETING, REPORT, THOUGHT, TOOL


def connection(caller):
    return {"base_url": str(caller.openai.base_url), "api_key": caller.openai.api_key}


class WithoutLangSmith:
    """Keeps LangChain from sending traces, whatever the developer's environment says."""

    @pytest.fixture(autouse=True)
    def _no_traces(self, monkeypatch):
        monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


class LangChainChat(WithoutLangSmith):
    """Tests `ChatOpenAI`."""

    @whole_and_streamed
    @pytest.mark.parametrize("api", ["chat", "responses"])
    def test_langchain_calls_a_tool_and_reads_its_result(self, caller, api, streamed):
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI

        function, cities = weather_tool()
        weather = tool(function)
        settings = {"use_responses_api": True} if api == "responses" else {}
        model = ChatOpenAI(model=NAME, **connection(caller), **settings).bind_tools([weather])

        def ask(*messages):
            if not streamed:
                return model.invoke(messages)
            first, *others = model.stream(messages)
            return sum(others, first)

        first = ask(QUESTION)
        (call,) = first.tool_calls
        assert ask(QUESTION, first, weather.invoke(call)).text == REPORT
        assert cities == [ARGUMENTS["city"]]


class LangChainEmbeddings(WithoutLangSmith):
    """Tests `OpenAIEmbeddings`, and the error by which LangChain knows an overflow."""

    def test_langchains_token_arrays_are_refused_with_the_setting_that_stops_them(self, caller, monkeypatch):
        import tiktoken
        from langchain_openai import OpenAIEmbeddings

        # It would download OpenAI's vocabulary. Any other makes the same kind of request.
        ranks = {bytes([byte]): byte for byte in range(256)}
        encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
        monkeypatch.setattr(tiktoken, "get_encoding", lambda name: encoding)
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(model=EMBED, **connection(caller)).embed_query("A cat sits on the mat.")

    def test_langchain_gets_the_true_embeddings_with_that_setting(self, caller):
        from langchain_openai import OpenAIEmbeddings

        texts = ["A cat sits on the mat.", "File your tax return by April."]
        embeddings = OpenAIEmbeddings(model=EMBED, **connection(caller), check_embedding_ctx_length=False)
        true = caller.openai.embeddings.create(model=EMBED, input=texts, encoding_format="float").data
        assert embeddings.embed_documents(texts) == [pytest.approx(each.embedding, abs=1e-3) for each in true]

    def test_langchain_recognises_an_overflow(self, caller):
        from langchain_core.exceptions import ContextOverflowError
        from langchain_openai import ChatOpenAI

        with pytest.raises(ContextOverflowError):
            ChatOpenAI(model=CHAT, **connection(caller)).invoke(TOO_LONG)


class AgentsSdk:
    """Tests an `Agent` with the default provider, which uses the Responses API."""

    @whole_and_streamed
    async def test_an_agent_calls_a_tool_and_reads_its_result(self, caller, streamed):
        import agents

        agents.set_tracing_disabled(True)
        function, cities = weather_tool()
        tools = [agents.function_tool(function)]
        agent = agents.Agent(name="Forecaster", instructions="Be brief.", model=NAME, tools=tools)
        async with openai.AsyncOpenAI(**connection(caller)) as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if streamed:
                result = agents.Runner.run_streamed(agent, QUESTION["content"], run_config=config)
                names = [event.name async for event in result.stream_events() if hasattr(event, "name")]
                assert {"tool_called", "tool_output"} <= set(names)
            else:
                result = await agents.Runner.run(agent, QUESTION["content"], run_config=config)
        assert (result.final_output, cities) == (REPORT, [ARGUMENTS["city"]])
        usage = result.context_wrapper.usage
        assert caller.usage(2) == (usage.input_tokens, usage.output_tokens)


class VercelAiSdk:
    """Tests `generateText` and `streamText` with the default provider, which uses the Responses API."""

    @whole_and_streamed
    def test_the_ai_sdk_calls_a_tool_and_reads_its_result(self, caller, streamed):
        report = vercel.run("tool", model=NAME, streamed=streamed, **connection(caller))
        assert report["calls"] == [{"name": TOOL, "input": ARGUMENTS}]
        assert (report["text"], report["endings"]) == (REPORT, ["tool-calls", "stop"])
        assert caller.usage(2) == (report["usage"]["inputTokens"], report["usage"]["outputTokens"])

    @pytest.mark.parametrize(
        ("scenario", "streamed"), [("conversation", False), ("conversation", True), ("page", True)]
    )
    def test_the_ai_sdks_second_turn_has_the_first_answer_in_its_prompt(self, caller, scenario, streamed):
        """By default it sends only the answer's ids, and the gateway stores no answers."""
        report = vercel.run(scenario, model=NAME, streamed=streamed, **connection(caller))
        assert report["first"] == {"text": GREETING, "reasoning": THOUGHT}
        assert (report["text"], report["referred"]) == (GREETING, report["whole"])
