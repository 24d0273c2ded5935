"""Finds the chat template that an engine uses for a request with tools."""

from typing import Any

from llmgw.artifacts.tree import Tree

LIMIT = 2**16
"""The characters that a pin keeps. The longest templates in use have about a third as many."""
FILES = ("additional_chat_templates/tool_use.jinja", "chat_template.jinja")


def of_checkpoint(tree: Tree) -> str | None:
    """Looks in the order in which Transformers lets one place override another."""
    for name in FILES:
        if name in tree.names:
            return _bounded(tree.whole(name).decode(errors="replace"))
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        if template := _bounded(_preferred(tree.json(name, optional=True).get("chat_template"))):
            return template
    return None


def of_gguf(fields: dict[str, Any]) -> str | None:
    return _bounded(fields.get("tokenizer.chat_template.tool_use") or fields.get("tokenizer.chat_template"))


def _preferred(given: object) -> object:
    """Settings hold one template, or several by name, as a list or as a mapping."""
    if isinstance(given, list):
        given = {str(each.get("name")): each.get("template") for each in given if isinstance(each, dict)}
    if isinstance(given, dict):
        return given.get("tool_use") or given.get("default")
    return given


def _bounded(template: object) -> str | None:
    if not isinstance(template, str) or not template:
        return None
    # JSON can spell a NUL or half a surrogate pair, and the store can hold neither.
    return template[:LIMIT].replace("\0", "").encode(errors="replace").decode()
