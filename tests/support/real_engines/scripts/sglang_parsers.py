"""Runs in SGLang's Python: the names of its parsers, and what they make of a model's output."""

import json
from types import SimpleNamespace

from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest
from sglang.srt.entrypoints.openai.serving_chat import OpenAIServingChat
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser
from sglang.srt.parser.template_detection import detect_reasoning_pattern


def starts_in_reasoning(case, request):
    """As its server decides it, from the template, the parser and the request."""
    forced, config = detect_reasoning_pattern(case["template"])
    server = SimpleNamespace(
        reasoning_parser=case["reasoning"],
        template_manager=SimpleNamespace(reasoning_config=config),
        _reasoning_detector=ReasoningParser(case["reasoning"]).detector,
    )
    return forced or OpenAIServingChat._get_reasoning_from_request(server, request)


def read(case, output, tools):
    request = ChatCompletionRequest(messages=[], tools=tools, chat_template_kwargs=case["defaults"] or None)
    reasoning, content, calls = "", output, []
    if case["reasoning"]:
        forced = starts_in_reasoning(case, request)
        parser = ReasoningParser(case["reasoning"], False, forced, request, tool_call_parser_active=True)
        reasoning, content = parser.parse_non_stream(output)
    if case["tool"]:
        content, calls = FunctionCallParser(request.tools, case["tool"]).parse_non_stream(content or "")
    calls = [[call.name, json.loads(call.parameters)] for call in calls]
    return [(reasoning or "").strip(), (content or "").strip(), calls]


def answer(question):
    results = {}
    for name, case in question["cases"].items():
        try:
            results[name] = [read(case, output, question["tools"]) for output in case["outputs"]]
        except Exception as error:  # noqa: BLE001 - the test shows it beside the model's name
            results[name] = repr(error)
    return {
        "tool": ["auto", *FunctionCallParser.ToolCallParserEnum],
        "reasoning": ["auto", *ReasoningParser.DetectorMap],
        "results": results,
    }
