"""The servers that a node may dial: those of `agent.yaml`, and then those that a server has told it of."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from llmgw.util.files import write_atomic

log = logging.getLogger(__name__)

_ADDRESSES = TypeAdapter(list[str])


class KnownServers:
    """Lists the servers that a node may dial, and keeps those that it has learnt of on its disk."""

    def __init__(self, configured: Sequence[str], file: Path) -> None:
        self._configured, self._file = list(configured), file
        self._learnt: list[str] = []
        with suppress(OSError, ValidationError):
            self._learnt = _ADDRESSES.validate_json(file.read_bytes())
        self.all = list(dict.fromkeys(self._configured + self._learnt))
        """Changed in place, so that whoever holds it sees a new server."""

    def learn(self, addresses: list[str]) -> None:
        if addresses == self._learnt:
            return
        self._learnt = addresses
        self.all[:] = dict.fromkeys(self._configured + addresses)
        try:
            write_atomic(self._file, _ADDRESSES.dump_json(addresses))
        except OSError as error:
            log.warning("cannot note the cluster's servers in %s: %s", self._file, error.strerror)

    def starting_with(self, server: str) -> list[str]:
        first = self.all.index(server) if server in self.all else 0
        return self.all[first:] + self.all[:first]

    def after(self, server: str) -> str:
        order = self.starting_with(server)
        return order[1 % len(order)] if server in order else order[0]
