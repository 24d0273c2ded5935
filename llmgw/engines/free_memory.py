"""How much of a GPU must be free for an engine that makes do with what it finds."""

from llmgw.proto.models import Profile


def tolerated(profile: Profile, size: int) -> int:
    return size // 10


def left_for_shares(size: int, foreign: int) -> int:
    return size - foreign
