"""Turns the tools of a Messages request, and the choice among them, into a chat's fields."""

from typing import Any

import msgspec

from llmgw.gateway.translation import messages_schema as schema
from llmgw.gateway.translation.messages_schema import invalid

_SEARCH = "tool_search_tool"
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "advisor", _SEARCH)
"""Anthropic runs these itself. A model is free not to use them, so an answer without them is still right."""


def tool_fields(request: schema.Request) -> dict[str, Any]:
    choice = request.tool_choice or schema.ToolChoice("auto")
    defined, offered = _tools(request)
    if choice.type == "tool":
        if choice.name not in defined:
            raise invalid(
                "tool_choice.name", "it must name a tool with an `input_schema`; llmgw runs no tools"
            )
        # llama.cpp takes no named choice. Every engine obeys `required`.
        functions = [defined[choice.name]]
    else:
        functions = [function for name, function in defined.items() if name in offered]
    if not functions:
        if choice.type == "any":
            raise invalid("tool_choice", "`any` needs a tool with an `input_schema`; llmgw runs no tools")
        return {}
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": "required" if choice.type in ("any", "tool") else choice.type,
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }


def _tools(request: schema.Request) -> tuple[dict[str, dict[str, Any]], set[str]]:
    """The functions by name, and the names that the model may call at the conversation's end."""
    tools = request.tools or []
    # Nothing here would run the search that finds the deferred tools.
    offer_all = any((tool.type or "").startswith(_SEARCH) for tool in tools)
    defined: dict[str, dict[str, Any]] = {}
    offered = {tool.name for tool in tools if offer_all or not tool.defer_loading}
    for number, tool in enumerate(tools):
        if tool.name in defined:
            raise invalid(f"tools[{number}].name", "each tool needs a name of its own")
        defined |= _function(tool, f"tools[{number}]")
    for number, message in enumerate(request.messages):
        for place, block in enumerate(() if isinstance(message.content, str) else message.content):
            if isinstance(block, schema.ToolResult) and isinstance(block.content, list):
                offered |= {
                    each.tool_name for each in block.content if isinstance(each, schema.ToolReference)
                }
            elif isinstance(block, schema.ToolRemoval):
                offered.discard(block.tool.name)
            elif isinstance(block, schema.ToolAddition):
                if isinstance(block.tool, schema.NamedTool):
                    offered.add(block.tool.name)
                else:
                    at = f"messages[{number}].content[{place}].tool.definition"
                    defined |= _function(block.tool.definition, at)
                    offered.add(block.tool.definition.name)
    return defined, offered


def _function(tool: schema.Tool, at: str) -> dict[str, dict[str, Any]]:
    """The tool under its name, or nothing for one that only Anthropic's servers could run or call."""
    if tool.type and tool.type != "custom":
        if tool.type.startswith(_SERVER_TOOLS):
            return {}
        raise invalid(f"{at}.type", "this model does not know the tool; give an `input_schema` and no `type`")
    if not tool.name:
        raise invalid(f"{at}.name", "the field is required")
    if tool.input_schema is None:
        raise invalid(f"{at}.input_schema", "the field is required")
    if tool.allowed_callers and "direct" not in tool.allowed_callers:
        raise invalid(f"{at}.allowed_callers", "llmgw runs no code that could call the tool; add `direct`")
    schema.check_depth(tool.input_schema, f"{at}.input_schema")
    description = tool.description or ""
    for example in tool.input_examples or ():
        schema.check_depth(example, f"{at}.input_examples")
        description += f"\n\nExample input: {msgspec.json.encode(example).decode()}"
    function: dict[str, Any] = {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
    }
    if tool.strict:
        function["strict"] = True
    return {tool.name: function}
