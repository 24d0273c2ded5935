"""A key's limits. A minute is the present second and the 59 before it."""

from llmgw.gateway.shared import RING, WINDOW, Shared
from llmgw.gateway.table import Key
from llmgw.relay.errors import ApiError

_NO_LIMIT = 2**63
_HEADERS = b"x-ratelimit-limit-%b: %d\r\nx-ratelimit-remaining-%b: %%d\r\nx-ratelimit-reset-%b: %ds\r\n"


def _header_lines(what: bytes, limit: int | None, reset: int) -> bytes:
    """With a `%d` for what remains. Empty if there is no limit."""
    return b"" if limit is None else _HEADERS % (what, limit, what, what, reset)


class Quota:
    """Holds one key to its limits, over all workers, during one second. Make it and use it under the lock.

    A key's row holds its open requests by worker, then a ring of its requests and one of its tokens.

    A ring has a word for each second, and then their sum. That is added up afresh each second, which also
    mends what a worker killed between two writes has left.
    """

    def __init__(self, shared: Shared, key: Key, second: int) -> None:
        words, row = shared.keys.words, shared.keys.find(key.hash)
        rings = row + shared.workers
        self.key, self.second, self._place, self._worker = key, second, second % WINDOW, shared.worker
        self._latest, self._open = words[row - 1 : row], words[row:rings]
        self._requests, self._tokens = words[rings : rings + RING], words[rings + RING : rings + 2 * RING]
        self._concurrent = _NO_LIMIT if key.concurrent is None else key.concurrent
        self._rpm = _NO_LIMIT if key.rpm is None else key.rpm
        self._tpm = _NO_LIMIT if key.tpm is None else key.tpm
        self._of_requests = _header_lines(b"requests", key.rpm, WINDOW)
        self._of_tokens = _header_lines(b"tokens", key.tpm, WINDOW)
        if second > self._latest[0]:
            self._advance()

    def _advance(self) -> None:
        """Empties the seconds that have left the minute."""
        for ring in (self._requests, self._tokens):
            for passed in range(max(self._latest[0], self.second - WINDOW) + 1, self.second + 1):
                ring[passed % WINDOW] = 0
            ring[WINDOW] = sum(ring[:WINDOW].tolist())
        self._latest[0] = self.second

    def enter(self, estimate: int) -> bytes:
        """Counts a request and gives its header lines, or refuses it and counts nothing."""
        requests, tokens = self._requests, self._tokens
        asked, used = requests[WINDOW], tokens[WINDOW]
        if asked >= self._rpm or used >= self._tpm or sum(self._open) >= self._concurrent:
            raise self._refusal()
        self._open[self._worker] += 1
        requests[self._place] += 1
        requests[WINDOW] = asked = asked + 1
        lines = self._of_requests and self._of_requests % (self._rpm - asked)
        if self._of_tokens:
            tokens[self._place] += estimate
            tokens[WINDOW] = used = used + estimate
            lines += self._of_tokens % (self._tpm - used if used < self._tpm else 0)
        return lines

    def add(self, tokens: int) -> None:
        """To this second, unless it has left the minute."""
        if self._latest[0] - self.second < WINDOW:
            self._tokens[self._place] += tokens
            self._tokens[WINDOW] += tokens

    def leave(self) -> None:
        """Needs no lock, since the count is this worker's own."""
        self._open[self._worker] -= 1

    def _refusal(self) -> ApiError:
        key, wait, limit = self.key, 1, f"{self._concurrent} concurrent requests"
        by_the_minute = (b"requests", self._requests, key.rpm), (b"tokens", self._tokens, key.tpm)
        for what, ring, most in by_the_minute:
            if most is not None and (needed := self._wait(ring, most)) >= wait:
                wait, limit = needed, f"{most} {what.decode()} a minute"
        lines = b"".join(
            _header_lines(what, most, wait) % max(most - ring[WINDOW], 0)
            for what, ring, most in by_the_minute
            if most is not None
        )
        headers = [(name, value) for name, _, value in (line.partition(b": ") for line in lines.splitlines())]
        message = f"key {key.name!r} is at its limit of {limit}; try again in {wait} s"
        return ApiError(429, "rate_limit_exceeded", message, headers=headers, retry_after=wait)

    def _wait(self, ring: memoryview, limit: int) -> int:
        """Seconds until enough has left the minute for one more request."""
        used, wait = ring[WINDOW], 0
        while used >= limit and wait < WINDOW:
            wait += 1
            used -= ring[(self._latest[0] + wait) % WINDOW]
        return wait


class Quotas:
    """Keeps the `Quota` of each key that has been used in the present second."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._present: dict[Key, Quota] = {}
        self._second_ends = 0.0

    def of(self, key: Key, now: float) -> Quota:
        """Hold the lock."""
        if now >= self._second_ends:
            self._present, self._second_ends = {}, now // 1 + 1
        if (quota := self._present.get(key)) is None:
            quota = self._present[key] = Quota(self._shared, key, int(now))
        return quota

    def correct(self, entered: Quota, estimate: int, tokens: int, now: float) -> None:
        """Replaces a request's estimate with its true count, which belongs to the present second."""
        with self._shared.lock:
            if now < entered.second + 1:
                entered.add(tokens - estimate)
            else:
                self.of(entered.key, now).add(tokens)
                entered.add(-estimate)
