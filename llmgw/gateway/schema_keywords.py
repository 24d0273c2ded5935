"""Which keywords of a JSON schema llama.cpp skips.

It takes each part of a schema for one thing, such as a reference or a string with a pattern, and reads only the
keywords of that thing.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

Part = dict[str, Any]

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_LENGTHS = {"minLength", "maxLength"}
_LIMITS: dict[str, Callable[[float, float], bool]] = {
    **dict.fromkeys(("minimum", "minLength"), operator.ge),
    **dict.fromkeys(("maximum", "maxLength"), operator.le),
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_SIZES = {"minItems", "maxItems"}
_OF_ANY_TYPE = {"$ref", "oneOf", "anyOf", "allOf", "const", "enum", "not", "if"}
_OF_TYPE = {
    "string": {"pattern", *_LENGTHS},
    "integer": {"multipleOf", *_BOUNDS},
    "number": {"multipleOf", *_BOUNDS},
    "array": {"items", "prefixItems", "uniqueItems", "contains", *_SIZES},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    },
    "boolean": set(),
    "null": set(),
}
"""The keywords that limit a value. Any other only describes it."""
_IDLE = {
    **dict.fromkeys(("minLength", "minItems", "minProperties"), (0,)),
    "uniqueItems": (False,),
    "required": ([],),
    "additionalProperties": (True,),
    "propertyNames": ({}, {"type": "string"}, True),
}
_ITS_FORMATS = ("date", "time", "date-time", "uuid")
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_TIME = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_PATTERNS = {
    "email": f"^[a-zA-Z0-9_+-]+([.][a-zA-Z0-9_+-]+)*@{_LABEL}([.]{_LABEL})+$",
    "hostname": f"^{_LABEL}([.]{_LABEL})*$",
    "ipv4": f"^{_BYTE}([.]{_BYTE}){{3}}$",
    "ipv6": "^[0-9a-f]{1,4}(:[0-9a-f]{1,4}){7}$",
    "duration": f"^P([0-9]+W|([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_TIME})?|{_TIME})$",
}
"""For the other formats that OpenAI enforces. To JSON Schema, a format is only a description."""
_LARGEST = 2**63 - 1


def _anything() -> Part:
    """llama.cpp takes an empty schema for any object."""
    return {"description": "Any value"}


def restate(part: Part) -> None:
    """Says the same in keywords that llama.cpp reads, where there are such."""
    types = _types_of(part)
    if isinstance(one := part.get("allOf"), list) and len(one) == 1 and "anyOf" not in part:
        part["anyOf"] = part.pop("allOf")
    if types:
        for choice in _listed(part.get("oneOf")) + _listed(part.get("anyOf")):
            if isinstance(choice, dict):
                choice.setdefault("type", types[0] if len(types) == 1 else types)
    if not part.keys().isdisjoint(("$ref", "oneOf", "anyOf", "const", "enum")):
        return
    if "string" in types and isinstance(format := part.get("format"), str) and format in _PATTERNS:
        part.setdefault("pattern", _PATTERNS[format])
    if "integer" in types and "number" not in types:
        _restate_bounds(part)
    if "array" in types:
        _restate_items(part)
    if "object" in types:
        _restate_properties(part)


def skipped(part: Part) -> list[str]:
    """The keywords that limit a value, and that llama.cpp would not read."""
    if "const" in part or "enum" in part:
        values = _listed(part.get("enum")) or [part.get("const")]
        broken = {
            name for name in part.keys() & _LIMITS if not all(_keeps(name, part[name], v) for v in values)
        }
        return sorted(broken | (part.keys() & {"$ref", "oneOf", "anyOf"}))
    found = set()
    for kind in _types_of(part) or _OF_TYPE:
        found |= (part.keys() & (_OF_ANY_TYPE | _OF_TYPE[kind])) - _read(part, kind)
    return sorted(name for name in found if part[name] not in _IDLE.get(name, ()))


def _keeps(keyword: str, limit: Any, value: Any) -> bool:
    """Whether a listed value is within one bound or length."""
    if keyword in _LENGTHS:
        value = len(value) if isinstance(value, str) else None
    return not (_is_number(value) and _is_number(limit)) or _LIMITS[keyword](value, limit)


def _read(part: Part, kind: str) -> set[str]:
    for keyword in ("$ref", "oneOf", "anyOf"):
        if keyword in part:
            return {keyword}
    if kind == "object":
        read = {"properties", "additionalProperties"}
        return read if _required_unlisted(part) else read | {"required"}
    if kind == "array":
        return _read_of_array(part)
    if kind == "string":
        if "pattern" in part or part.get("format") in _ITS_FORMATS:
            return {"pattern"}
        return _LENGTHS if "type" in part else set()
    if kind == "integer" and "type" in part:
        return {"minimum", "maximum", "multipleOf"} if part.get("multipleOf") == 1 else {"minimum", "maximum"}
    return set()


def _read_of_array(part: Part) -> set[str]:
    keyword = "items" if "items" in part else "prefixItems"
    if not isinstance(items := part.get(keyword), list):
        return {keyword, *_SIZES} if keyword in part else set()
    # A tuple has exactly these items.
    least, most = part.get("minItems", 0), part.get("maxItems", len(items))
    fits = _is_number(least) and _is_number(most) and least <= len(items) <= most
    return {keyword, *_SIZES} if fits else {keyword}


def _restate_bounds(part: Part) -> None:
    """It reads one bound on each side, and cuts it to 64 bits without a fraction."""
    given = {name: part.pop(name) for name in _BOUNDS if _is_number(part.get(name))}
    lows = [
        math.ceil(given.get("minimum", -_LARGEST)),
        math.floor(given.get("exclusiveMinimum", -_LARGEST)) + 1,
    ]
    highs = [
        math.floor(given.get("maximum", _LARGEST)),
        math.ceil(given.get("exclusiveMaximum", _LARGEST)) - 1,
    ]
    if max(lows) > 1 - _LARGEST:
        part["minimum"] = max(lows)
    if min(highs) < _LARGEST - 1:
        part["maximum"] = min(highs)


def _restate_items(part: Part) -> None:
    if "prefixItems" in part:
        # Then there are no further items, which fits whatever is said of them.
        part.pop("items", None)
    elif part.get("items", {}) in ({}, True):
        part["items"] = _anything()


def _restate_properties(part: Part) -> None:
    properties, others = part.get("properties", {}), part.get("additionalProperties", True)
    if not isinstance(properties, dict):
        return
    if others == {}:
        part["additionalProperties"] = others = True
    if not isinstance(others, dict):
        properties |= dict.fromkeys(_required_unlisted(part), True)
    if properties:
        part["properties"] = {
            name: _anything() if each in ({}, True) else each for name, each in properties.items()
        }


def _required_unlisted(part: Part) -> list[str]:
    properties = part.get("properties")
    listed = properties if isinstance(properties, dict) else {}
    return [name for name in _listed(part.get("required")) if isinstance(name, str) and name not in listed]


def _types_of(part: Part) -> list[str]:
    """Each known one once, since they are copied into every choice."""
    given = part.get("type")
    known = (kind for kind in _listed(given) or [given] if isinstance(kind, str) and kind in _OF_TYPE)
    return list(dict.fromkeys(known))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
