"""A key's limits. A minute is the present second and the 59 before it."""

from llmgw.gateway.shared import RING, WINDOW, Shared
from llmgw.gateway.table import Key
from llmgw.relay.errors import ApiError

_HEADERS = b"x-ratelimit-limit-%b: %%d\r\nx-ratelimit-remaining-%b: %%d\r\nx-ratelimit-reset-%b: %%ds\r\n"
_OF_REQUESTS, _OF_TOKENS = (_HEADERS % (what, what, what) for what in (b"requests", b"tokens"))


def _headers(key: Key, requests: int, tokens: int, reset: int) -> bytes:
    lines = b""
    if key.rpm is not None:
        lines = _OF_REQUESTS % (key.rpm, key.rpm - requests if requests < key.rpm else 0, reset)
    if key.tpm is not None:
        lines += _OF_TOKENS % (key.tpm, key.tpm - tokens if tokens < key.tpm else 0, reset)
    return lines


class Quotas:
    """Holds each key to its limits, over all workers.

    A key's row holds its open requests by worker, then a ring of its requests and one of its tokens.

    A ring has a word for each second, and then their sum. That is added up afresh each second, which also
    mends what a worker killed between two writes has left.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._words = shared.keys.words

    def enter(self, key: Key, tokens: int, now: float) -> tuple[int, bytes]:
        """Counts a request, or refuses it and counts nothing. Gives the row, for `leave`, and header lines."""
        shared, words, second = self._shared, self._words, int(now)
        with shared.lock:
            row = shared.keys.find(key.hash)
            if second > words[row - 1]:
                self._advance(row, second)
            requests = row + shared.workers
            spent = requests + RING
            held = words[row] if shared.workers == 1 else sum(words[row:requests])
            asked, used = words[requests + WINDOW], words[spent + WINDOW]
            wait, limit = 0, ""
            if key.concurrent is not None and held >= key.concurrent:
                wait, limit = 1, f"{key.concurrent} concurrent requests"
            if key.rpm is not None and asked >= key.rpm:
                wait, limit = self._wait(row, requests, key.rpm), f"{key.rpm} requests a minute"
            if key.tpm is not None and used >= key.tpm:
                wait_for_tokens = self._wait(row, spent, key.tpm)
                if wait_for_tokens >= wait:
                    wait, limit = wait_for_tokens, f"{key.tpm} tokens a minute"
            if not limit:
                words[row + shared.worker] += 1
                words[requests + second % WINDOW] += 1
                words[requests + WINDOW] = asked + 1
                words[spent + second % WINDOW] += tokens
                words[spent + WINDOW] = used + tokens
                return row, _headers(key, asked + 1, used + tokens, WINDOW)
        message = f"key {key.name!r} is at its limit of {limit}; try again in {wait} s"
        lines = _headers(key, asked, used, wait).splitlines()
        headers = [(name, value) for name, _, value in (line.partition(b": ") for line in lines)]
        raise ApiError(429, "rate_limit_exceeded", message, headers=headers, retry_after=wait)

    def leave(self, row: int, entered: float, estimated: int, tokens: int, now: float) -> None:
        """Replaces the estimate with the true count."""
        shared, words = self._shared, self._words
        if estimated or tokens:
            spent, second, first = row + shared.workers + RING, int(now), int(entered)
            with shared.lock:
                if second > words[row - 1]:
                    self._advance(row, second)
                if first == second:
                    tokens -= estimated
                elif words[row - 1] - first < WINDOW:
                    words[spent + first % WINDOW] -= estimated
                    words[spent + WINDOW] -= estimated
                words[spent + second % WINDOW] += tokens
                words[spent + WINDOW] += tokens
        words[row + shared.worker] -= 1

    def _advance(self, row: int, second: int) -> None:
        """Empties the seconds that have left the minute."""
        words, requests = self._words, row + self._shared.workers
        for ring in (requests, requests + RING):
            for passed in range(max(words[row - 1], second - WINDOW) + 1, second + 1):
                words[ring + passed % WINDOW] = 0
            words[ring + WINDOW] = sum(words[ring : ring + WINDOW])
        words[row - 1] = second

    def _wait(self, row: int, ring: int, limit: int) -> int:
        """Seconds until enough has left the minute for one more request."""
        words = self._words
        used, wait = words[ring + WINDOW], 0
        while used >= limit and wait < WINDOW:
            wait += 1
            used -= words[ring + (words[row - 1] + wait) % WINDOW]
        return wait
