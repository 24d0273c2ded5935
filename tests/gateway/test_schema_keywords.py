"""What llama.cpp would skip of a schema is restated or refused. `test_refusals_real.py` runs what is restated."""

import datetime
import enum
import uuid
from contextlib import suppress
from typing import Annotated, Any, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib._pydantic import to_strict_json_schema

from llmgw.relay.errors import ApiError
from tests.gateway.test_parameters import adapted, format_of, refusal, tool

TEXT, WHOLE, ANY = {"type": "string"}, {"type": "integer"}, {"description": "Any value"}
SKIPPED = [
    ("minimum", {"type": "number", "minimum": 0}),
    ("exclusiveMaximum", {"type": ["number", "null"], "exclusiveMaximum": 1}),
    ("multipleOf", WHOLE | {"multipleOf": 5}),
    ("maximum", {"maximum": 5}),
    ("maxLength", TEXT | {"pattern": "^a+$", "maxLength": 3}),
    ("minLength", TEXT | {"format": "date", "minLength": 11}),
    ("uniqueItems", {"type": "array", "items": TEXT, "uniqueItems": True}),
    ("contains", {"type": "array", "contains": TEXT}),
    ("minItems", {"type": "array", "prefixItems": [TEXT], "minItems": 2}),
    ("minProperties", {"type": "object", "minProperties": 1}),
    ("patternProperties", {"type": "object", "patternProperties": {"^a$": TEXT}}),
    ("propertyNames", {"type": "object", "propertyNames": {"enum": ["a"]}}),
    ("dependentRequired", {"type": "object", "dependentRequired": {"a": ["b"]}}),
    ("required", {"type": "object", "additionalProperties": WHOLE, "required": ["a"]}),
    ("properties", {"properties": {"a": TEXT}, "anyOf": [{"required": ["a"]}]}),
    ("maxLength", {"$ref": "#/$defs/a", "maxLength": 3}),
    ("allOf", {"allOf": [TEXT, {"minLength": 1}]}),
    ("not", TEXT | {"not": {"const": "a"}}),
    ("if", {"if": TEXT, "then": {"const": "a"}}),
]


def restated(schema):
    return adapted(response_format=format_of(schema))["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize(("keyword", "schema"), SKIPPED)
def test_what_would_be_skipped_is_refused_but_in_a_loose_tool(keyword, schema):
    assert f"`{keyword} " in refusal(response_format=format_of({"type": "array", "items": schema}))
    assert f"`{keyword} " in refusal(tools=[tool("a", {"b": schema}, strict=True)])
    loose = [tool("a", {"b": schema})]
    assert adapted(tools=loose) in (None, {"tools": loose})


@pytest.mark.parametrize(
    ("schema", "same"),
    [
        (
            WHOLE | {"minimum": 0, "exclusiveMinimum": 2.5, "maximum": 7.5},
            WHOLE | {"minimum": 3, "maximum": 7},
        ),
        (WHOLE | {"exclusiveMaximum": -1.5, "minimum": -1e30}, WHOLE | {"maximum": -2}),
        ({"allOf": [TEXT]}, {"anyOf": [TEXT]}),
        (TEXT | {"anyOf": [{"maxLength": 1}]}, TEXT | {"anyOf": [TEXT | {"maxLength": 1}]}),
        ({"type": "array", "minItems": 2}, {"type": "array", "minItems": 2, "items": ANY}),
        ({"type": "array", "prefixItems": [TEXT], "items": False}, {"type": "array", "prefixItems": [TEXT]}),
        (
            {"type": "object", "required": ["a"]},
            {"type": "object", "required": ["a"], "properties": {"a": ANY}},
        ),
    ],
)
def test_what_can_be_said_in_keywords_that_are_read_is_restated(schema, same):
    assert restated(schema) == same


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    friends: list["Cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Everyday(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(min_length=1, max_length=20, description="Its name.")]
    age: Annotated[int, pydantic.Field(ge=0, le=30)] | None = None
    weight: float
    colour: Annotated[Colour, pydantic.Field(description="Of its coat.")]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    born: datetime.datetime
    id: uuid.UUID
    home: pydantic.AnyUrl
    place: tuple[float, float]
    scores: dict[str, int]
    more: Any


@pytest.mark.parametrize("schema", [Everyday.model_json_schema(), to_strict_json_schema(Everyday)])
def test_an_everyday_schema_passes_unchanged(schema):
    assert restated(schema) == schema


_KEYWORDS = st.sampled_from(
    sorted({name for _, schema in SKIPPED for name in schema} | {"oneOf", "maxItems"})
)
_TYPES = st.sampled_from(["string", "integer", "array", "object"])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TYPES,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYWORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=50)
@given(_TYPES, st.dictionaries(_KEYWORDS, _VALUES, max_size=4))
def test_any_schema_is_refused_or_restated_for_good(kind, keywords):
    with suppress(ApiError):
        once = restated({"type": kind} | keywords)
        assert restated(once) == once
