"""YAML files to models and back. A scalar stays text until the model's own type converts it."""

from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from llmgw.config.problems import Place, branches, fields_of, first_few, inside, problems
from llmgw.config.yamltree import Node, located, read_tree
from llmgw.util.errors import BadInput
from llmgw.util.text import decode

M = TypeVar("M", bound=BaseModel)


def _no_value(node: Node, annotation: Any) -> Any:
    """What nothing, `null` or `~` means where there is no default to fall back on."""
    admitted = [get_origin(branch) or branch for branch in branches(annotation)]
    if NoneType in admitted:
        return None
    if str in admitted:
        return node.value
    if list in admitted:
        return []
    return {} if dict in admitted or fields_of(annotation) else None


def _data(node: Node, annotation: Any) -> Any:
    if isinstance(node.value, str):
        return _no_value(node, annotation) if node.is_null else node.value
    if isinstance(node.value, list):
        item = inside(annotation, 0)
        return [None if child.is_empty else _data(child, item) for child in node.value]
    fields, other, data = fields_of(annotation), inside(annotation, ""), {}
    for key, child in node.value.items():
        field = fields.get(key)
        has_default = field is not None and not field.is_required()
        expected = field.annotation if field else other
        if has_default and (child.is_empty or (child.is_null and NoneType not in branches(expected))):
            continue
        data[key] = _data(child, expected)
    return data


def _line(node: Node, place: Place) -> int:
    line = node.line
    for step in place:
        if isinstance(node.value, dict) and isinstance(step, str) and step in node.value:
            line, node = node.key_lines[step], node.value[step]
        elif isinstance(node.value, list) and isinstance(step, int):
            node = node.value[step]
            line = node.line
        else:
            break
    return line


def parse(content: bytes, model: type[M], *, name: str, folder: Path | None = None) -> M:
    """`name` is what errors call the file. Relative paths in it start from `folder`."""
    tree = read_tree(content, name)
    if isinstance(tree.value, dict):
        # Shared settings need somewhere to stand, and every other unknown key is refused.
        tree.value = {k: node for k, node in tree.value.items() if not (k.startswith("x-") and node.anchored)}
    try:
        return model.model_validate(_data(tree, model), context={"folder": folder} if folder else None)
    except ValidationError as error:
        found = sorted((_line(tree, place), text) for place, text in problems(error, model))
        raise BadInput(first_few([located(name, line, text) for line, text in found], "\n")) from None


class _Dumper(yaml.SafeDumper):
    """Writes YAML that reads back as the same text."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if not text.isprintable():
            # Only double quotes carry every kind of line break and control character unchanged.
            style = "|" if text.strip() and text.replace("\n", "").isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump(data: object) -> str:
    """YAML that `parse` reads back the same. A model gives the keys that differ from their defaults."""
    if isinstance(data, BaseModel):
        data = data.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    return yaml.dump(
        to_jsonable_python(data), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20
    )


def with_keys(content: bytes, added: dict[str, Any]) -> bytes:
    """A file that `parse` has read, with its comments, and with more keys at its end."""
    if not added:
        return content
    text = decode(content)
    if text and not text.endswith("\n"):
        text += "\n"
    return (text + dump(added)).encode()
