"""Runs in vLLM's Python: the names of its parsers, and what they make of a model's output."""

import json
import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

MARKER = re.compile(r"<[^<>\s=]+>|\[/?[A-Z_]+\]")


def tokenizer_for(text):
    """A token for each byte, and one for each marker in the text."""
    alphabet = {byte: number for number, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(alphabet, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(sorted({"<think>", "</think>", *MARKER.findall(text)}))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def read(case, output, tools):
    tokenizer = tokenizer_for((case["template"] or "") + "".join(case["outputs"]))
    parser = ParserManager.get_parser(
        case["tool"], case["reasoning"], enable_auto_tools=True, tokenizer=tokenizer
    )
    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
    parser = parser(tokenizer, request.tools, chat_template_kwargs=case["defaults"])
    reasoning, content, calls = parser.parse(output, request, True, tokenizer.encode(output))
    calls = [[call.name, json.loads(call.arguments)] for call in calls or []]
    return [(reasoning or "").strip(), (content or "").strip(), calls]


def answer(question):
    results = {}
    for name, case in question["cases"].items():
        try:
            results[name] = [read(case, output, question["tools"]) for output in case["outputs"]]
        except Exception as error:  # noqa: BLE001 - the test shows it beside the model's name
            results[name] = repr(error)
    return {
        "tool": ToolParserManager.list_registered(),
        "reasoning": ReasoningParserManager.list_registered(),
        "results": results,
    }
