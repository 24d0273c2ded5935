"""The request log's fields go by position, and gateways keep it on their disks across an upgrade."""

import msgspec

from llmgw.proto import log_batch

# As release 0.2.0 sends them, in its order. Never edit these.
ENTRY = {
    "key": "5" * 64,
    "model": "chat",
    "id": b"18f3a9c2d4e6b70051c2aa07",
    "api": b"/chat/completions",
    "status": 502,
    "error": "backend_failed",
    "replica": "chat-2",
    "failure": "chat-1: it answered 500",
    "retries": 1,
    "continued": True,
    "prompt_tokens": 7,
    "completion_tokens": 2,
    "cached_tokens": 5,
    "queue": 0.25,
    "first_token": 0.5,
    "total": 0.75,
    "stranger": False,
}
GAP = {"cause": "backlog", "since": 1.5, "until": 2.5, "requests": 3}


def sent(*later):
    return msgspec.msgpack.encode([[[*ENTRY.values(), *later]], [[*GAP.values(), *later]], *later])


def test_what_a_release_sent_is_still_read_with_the_same_meaning():
    batch = log_batch.checked(sent())
    for parsed, recorded in ((batch.entries[0], ENTRY), (batch.gaps[0], GAP)):
        assert {name: getattr(parsed, name) for name in recorded} == recorded


def test_a_later_releases_fields_are_passed_over():
    later = [None] * len(log_batch.Entry.__struct_fields__)
    assert log_batch.checked(sent(*later)) == log_batch.checked(sent())
