import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.gateway import body
from llmgw.gateway.body import MAX_FIELDS, deeper_than, parse_body
from llmgw.gateway.dialects import UNKNOWN
from llmgw.relay.errors import ApiError

TEXT = st.text('[]{}"\\a', max_size=6)
VALUES = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=20)


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.integers(1, 9))
def test_depth_is_exact_whatever_the_strings_hold_and_wherever_the_slices_fall(value, size):
    content = json.dumps([value]).encode()
    with mock.patch.object(body, "SLICE", size):
        assert deeper_than(content, depth(value))
        assert not deeper_than(content, depth(value) + 1)


def test_renaming_the_model_leaves_every_other_value_as_it_was():
    parsed = parse_body(b'\xef\xbb\xbf{"x": {"model": "a", "n": 1.10}, "model": "a", "big": 1e999}')
    assert parsed.for_model('b"') == b'{"x":{"model": "a", "n": 1.10},"model":"b\\"","big":1e999}'


@pytest.mark.parametrize(
    "options", ["", ', "stream_options": null', ', "stream_options": {"include_usage": false, "new": 1}']
)
def test_asking_for_usage_keeps_the_clients_other_options(options):
    content = f'{{"model": "a", "stream": true{options}}} \n'.encode()
    sent = parse_body(content).with_usage("a", UNKNOWN)
    expected = {"include_usage": True} | ({"new": 1} if "new" in options else {})
    assert json.loads(sent) == {"model": "a", "stream": True, "stream_options": expected}
    assert sent.count(b"stream_options") == 1


@pytest.mark.parametrize("shape", [b'{"model":"a",%b}', b'{"model":"a","stream_options":{%b}}'])
def test_a_body_with_too_many_fields_of_its_own_is_refused(shape):
    def with_fields(number):
        return shape % b",".join(b'"%d":0' % each for each in range(number))

    assert json.loads(parse_body(with_fields(MAX_FIELDS - 2)).with_usage("b", UNKNOWN))["model"] == "b"
    with pytest.raises(ApiError, match="more than 65,536 fields"):
        parse_body(with_fields(MAX_FIELDS))
    nested = parse_body(b'{"model":"a","metadata":%b}' % with_fields(MAX_FIELDS))
    assert nested.model == "a"
