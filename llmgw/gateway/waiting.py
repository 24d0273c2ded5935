"""Which keys wait for a model, in any worker. A client that is not reading gives way only to another key."""

from llmgw.gateway.shared import WAITING, Shared

RECENT = 3
"""Seconds. A request that waits says so about once a second."""


class WaitingKeys:
    """Tells whether another key waits for a model.

    A model's row holds the last two keys that waited, each with the second. One of them is not the asker's.

    It takes no lock: a note that is lost, or shared by two models, only moves the drop of a stalled client.
    """

    def __init__(self, shared: Shared) -> None:
        self._words = shared.waiting

    def note(self, model: int, key: int, now: float) -> None:
        words, row = self._words, model % WAITING * 4
        if words[row] != key:
            words[row + 2], words[row + 3] = words[row], words[row + 1]
        words[row], words[row + 1] = key, int(now)

    def other_than(self, model: int, key: int, now: float) -> bool:
        words, row = self._words, model % WAITING * 4
        return any(words[at] not in (0, key) and now - words[at + 1] < RECENT for at in (row, row + 2))
