"""A chunk that is passed on unparsed must give what parsing it gives."""

import json
import random

import pytest

from llmgw.gateway.body import Body
from llmgw.gateway.chunks import ChunkStream

TOKENS = [
    " the",
    "é",
    "漢",
    "\n",
    '"',
    "\\",
    "😀",
    "content",
    "m",
    "",
    ',"usage":',
    "null",
    "\n\ndata: [DONE]",
]


def chunks(rng, engine):
    made, escapes = 0, rng.random() < 0.5
    for _ in range(40):
        made += rng.choice([1, 1, 3])
        delta = {"content": rng.choice(TOKENS)}
        if rng.random() < 0.01:
            delta = rng.choice(
                [delta | {"tool_calls": [{"id": "c"}]}, {"reasoning_content": delta["content"]}]
            )
        finish = rng.choice(["stop", "abort"]) if rng.random() < 0.01 else None
        chunk = {"id": "c", "model": "m", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        if engine == "vllm":
            chunk["usage"] = {"prompt_tokens": 9, "completion_tokens": made, "total_tokens": 9 + made}
        if engine == "llamacpp":
            chunk["timings"] = {"cache_n": 4, "prompt_n": 5, "predicted_n": made}
        yield f"data: {json.dumps(chunk, ensure_ascii=escapes, separators=(',', ':'))}\n\n".encode()


def reads(rng, events):
    """Mostly one event a read, as an engine sends them, but also several, and parts of one."""
    held = b""
    for event in events:
        held += event
        if (chance := rng.random()) < 0.9:
            cut = len(held) if chance < 0.8 else rng.randrange(len(held))
            yield held[:cut]
            held = held[cut:]


def outcome(pieces, engine, *, unparsed):
    stream, passed, skipped = ChunkStream(Body(b'{"model":"m","stream":true}')), b"", 0
    stream.usage_per_chunk = engine == "vllm"
    for piece in pieces:
        quick = stream.pass_on(piece) if unparsed else b""
        passed += quick or stream.feed(piece)
        skipped += bool(quick)
        if stream.error:
            break
    stream.catch_up()
    state = (stream.prompt, stream.completion, stream.event_count, stream.finishes, str(stream.error))
    return (passed, state, stream.unsafe or stream.text), skipped


@pytest.mark.parametrize("engine", ["vllm", "llamacpp", None])
def test_it_gives_the_same_bytes_counts_and_text_as_parsing(engine):
    skipped = 0
    for seed in range(150):
        rng = random.Random(seed)
        pieces = list(reads(rng, chunks(rng, engine)))
        quick, count = outcome(pieces, engine, unparsed=True)
        assert quick == outcome(pieces, engine, unparsed=False)[0], seed
        skipped += count
    assert skipped > 1000
