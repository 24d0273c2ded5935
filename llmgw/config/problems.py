"""What a model refused, in plain words."""

import re
from difflib import get_close_matches
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from llmgw.config.yamltree import show_key
from llmgw.proto.base import Settings

MOST_SHOWN = 5
_MOST_EXAMINED = 200
"""Aliases can repeat one mistake a hundred thousand times."""
Place = tuple[str | int, ...]

_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", list: "a list", dict: "a mapping"}
_LIMITS = {
    "greater_than": "must be more than {gt}",
    "greater_than_equal": "must be at least {ge}",
    "less_than": "must be less than {lt}",
    "less_than_equal": "must be at most {le}",
    "too_short": "needs at least {min_length} item(s)",
    "too_long": "takes at most {max_length} item(s)",
    "string_too_short": "needs at least {min_length} character(s)",
    "string_too_long": "takes at most {max_length} character(s)",
    "literal_error": "must be {expected}",
    "finite_number": "must be a finite number",
    "string_pattern_mismatch": "is empty, too long, or holds a space or a character that it may not",
}
_SECRET_KEYS = {"api_key", "client_secret", "env", "notify", "remind"}
# A slip of indentation or punctuation can carry a secret into the value of another key.
_SECRET = re.compile(
    r"(?i)((?:api[_-]?key|client[_-]?secret)\s*[:=]\s*+)(?!VALUE`)[^\s'\"]+|(://)[^/\s]*(?=@)"
)


class Problem(NamedTuple):
    """One mistake in a file, and where it is."""

    place: Place
    text: str


def branches(annotation: Any) -> list[Any]:
    """The types that an annotation admits, without their metadata."""
    if get_origin(annotation) is Annotated:
        return branches(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [branch for member in get_args(annotation) for branch in branches(member)]
    return [annotation]


@cache
def _fields(model: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field for name, field in model.model_fields.items()}


def fields_of(annotation: Any) -> dict[str, Any]:
    """By the key that a file gives them. Empty unless the annotation admits a model."""
    for branch in branches(annotation):
        if isinstance(branch, type) and issubclass(branch, BaseModel):
            return _fields(branch)
    return {}


def inside(annotation: Any, step: str | int) -> Any:
    """The annotation of the value under a key or an index."""
    if isinstance(step, str) and (field := fields_of(annotation).get(step)):
        return field.annotation
    for branch in branches(annotation):
        if get_origin(branch) is (dict if isinstance(step, str) else list):
            return get_args(branch)[-1]
    return Any


def _wanted(annotation: Any) -> str:
    words = []
    for branch in branches(annotation):
        if keys := list(fields_of(branch)):
            words.append(f"a mapping with keys such as {' and '.join(f'`{key}`' for key in keys[:2])}")
        elif get_origin(branch) is Literal:
            words.append(" or ".join(map(str, get_args(branch))))
        elif branch is not NoneType:
            words.append(
                "of another type" if branch is Any else _NOUNS.get(get_origin(branch) or branch, "text")
            )
    return ", or ".join(dict.fromkeys(words))


def _name(place: Place) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{show_key(step)[1:-1]}" for step in place)
    return "".join(steps).removeprefix(".")


def _given(value: object, place: Place) -> str:
    if isinstance(value, dict | list):
        return ", not a mapping" if isinstance(value, dict) else ", not a list"
    if value is None:
        return ", but has no value"
    # At the top, the value may be a whole file of another kind, such as a token.
    return "" if not place or _SECRET_KEYS.intersection(place) else f", not {repr(value)[:60]}"


def _resolve(location: Place, model: Any) -> tuple[Place, Any, Any]:
    """Drops the steps by which pydantic names a union's members. Also gives the last two annotations."""
    place: list[str | int] = []
    parent, annotation, named_member = Any, model, False
    for step in location:
        if not named_member and len([b for b in branches(annotation) if b is not NoneType]) > 1:
            named_member = True
        elif step != "[key]":
            place.append(step)
            parent, annotation, named_member = annotation, inside(annotation, step), False
    return tuple(place), parent, annotation


def _unknown_key(place: Place, valid: list[str]) -> str:
    key = str(place[-1])
    text = f"unknown key {show_key(key)}" + (f" in {_name(place[:-1])}" if place[:-1] else "")
    word = re.split(r"[:=]", key[:100])[0].strip().lower().replace("-", "_")
    if word in valid and re.search("[:=]", key):
        return f"{text}; write `{word}: VALUE`, with a space after the colon"
    if near := get_close_matches(word, valid, n=1, cutoff=0.6):
        return f"{text}; did you mean `{near[0]}`?"
    return f"{text}; the keys here are {', '.join(valid)}" if valid else text


def _is_mismatch(detail: ErrorDetails) -> bool:
    return detail["type"].endswith(("_type", "_parsing", "_from_float", "_parsing_size"))


def _sentence(detail: ErrorDetails, place: Place, parent: Any, annotation: Any) -> str:
    kind, context, subject = detail["type"], detail.get("ctx", {}), _name(place) or "the content"
    if kind == "extra_forbidden":
        return _unknown_key(place, list(fields_of(parent)))
    if kind == "missing":
        return f"`{place[-1]}` is missing" + (f" from {_name(place[:-1])}" if place[:-1] else "")
    if kind == "json_invalid":
        return f"the content is not JSON ({context['error']})"
    if _is_mismatch(detail):
        return f"{subject} must be {_wanted(annotation)}{_given(detail['input'], place)}"
    if kind in _LIMITS:
        given = "" if kind.startswith(("too_", "string_")) else _given(detail["input"], place)
        return f"{subject} {_LIMITS[kind].format(**context)}{given}"
    reason = str(context.get("error", detail["msg"]))
    return f"{subject}: {reason}" if place else reason


def problems(error: ValidationError, model: type[BaseModel] | None = None) -> list[Problem]:
    root = model or next((known for known in Settings.__subclasses__() if known.__name__ == error.title), Any)
    details = error.errors(include_url=False)[:_MOST_EXAMINED]
    found = [(detail, *_resolve(detail["loc"], root)) for detail in details]
    # Each member of a union complains. The one that got furthest is the one that was meant.
    entered = {place[:n] for d, place, _, _ in found for n in range(len(place) + (not _is_mismatch(d)))}
    misspelt = {place[:-1] for detail, place, _, _ in found if detail["type"] == "extra_forbidden"}
    said = (
        Problem(place, _SECRET.sub(r"\1\2***", _sentence(detail, place, parent, annotation)))
        for detail, place, parent, annotation in found
        if not (_is_mismatch(detail) and place in entered)
        and not (detail["type"] == "missing" and place[:-1] in misspelt)
    )
    return list(dict.fromkeys(said))


def first_few(sentences: list[str], between: str) -> str:
    return between.join(sentences[:MOST_SHOWN] + (["and more"] if sentences[MOST_SHOWN:] else []))


def explain(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    """One line that never holds an `api_key` or a value of `env`.

    `model` is needed only where it is not a direct `Settings`.
    """
    return first_few([problem.text for problem in problems(error, model)], "; ")
