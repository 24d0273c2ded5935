import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmgw.gateway.body import parse_body
from llmgw.gateway.chunks import ChunkStream
from llmgw.gateway.events import MAX_EVENT, Events, data_of
from llmgw.relay.errors import Broken
from tests.gateway.scripted import DONE, chunk, counts


def new_stream():
    return ChunkStream(parse_body(b'{"model": "m", "stream": true}'))


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.lists(st.integers(0, 70)))
def test_only_whole_events_pass_wherever_the_reads_are_cut(eol, cuts):
    stream = "data: é😀\n\n: hello\ndata:a\ndata:b\n\ndata: [DONE]\n\n".replace("\n", eol).encode()
    events, edges = Events(), [0, *sorted(cuts), len(stream)]
    passed = [event for start, end in pairwise(edges) for event in events.feed(stream[start:end])]
    assert [data_of(event).decode() for event in passed] == ["é😀", "a\nb", "[DONE]"]


def test_a_models_own_words_neither_end_a_stream_nor_count_as_usage():
    stream = new_stream()
    words = '\n\ndata: [DONE]\n\ndata: {"error": {"finish_reason": "stop"}},"usage":{"prompt_tokens":9}'
    assert stream.feed(chunk(words, usage=counts(2, 1))) == chunk(words)
    assert (stream.outcome, stream.error, stream.finishes, stream.prompt) == (None, None, 0, 2)


@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 1}, {"sort_keys": True}])
def test_usage_is_hidden_however_the_chunk_is_written(style):
    rest = {"choices": [{"delta": {"content": "a"}}], "zone": 1.5}
    usage = counts(2, 1) | {"details": {"cached": 0}}
    lines = json.dumps({"usage": usage, **rest}, **style).splitlines()
    passed = new_stream().feed("".join(f"data: {line}\n" for line in lines).encode() + b"\n")
    assert json.loads(data_of(passed.strip())) == rest


def test_a_last_done_without_its_blank_line_is_completed_but_half_an_event_is_not():
    stream, cut = new_stream(), new_stream()
    stream.feed(chunk("a"))
    assert stream.feed(DONE.strip()) == cut.feed(chunk("a")[:-3]) == b""
    assert (stream.rest(), stream.outcome) == (DONE, "ok")
    assert (cut.rest(), cut.completion) == (b"", 0)


def test_an_endless_event_is_not_held():
    with pytest.raises(Broken, match="16 MiB"):
        Events().feed(bytes(MAX_EVENT + 1))
