"""The engine's output, bounded on disk and in memory."""

import codecs
import os
from contextlib import suppress
from pathlib import Path

from llmgw.proto.runner import LogChunk

FILE_LIMIT = 8 * 2**20
MEMORY_LIMIT = 2**20
CHUNK_LIMIT = 64 * 1024


class EngineLog:
    """Keeps the end of an engine's output, in a file and in memory.

    Readers are served from memory, so a full disk does not hide why an engine crashed.
    """

    def __init__(self, path: Path, file_limit: int = FILE_LIMIT, memory_limit: int = MEMORY_LIMIT) -> None:
        self._path = path
        self._file_limit = file_limit
        self._memory_limit = memory_limit
        self._recent = bytearray()
        self._start = 0
        with suppress(OSError), path.open("rb") as file:
            self._start = file.seek(max(0, os.fstat(file.fileno()).st_size - memory_limit))
            self._recent += file.read(memory_limit)

    @property
    def end(self) -> int:
        return self._start + len(self._recent)

    def append(self, data: bytes) -> None:
        self._recent += data
        if (excess := len(self._recent) - self._memory_limit) > 0:
            del self._recent[:excess]
            self._start += excess
        # On a full disk these lines are lost to the file, and the engine serves on.
        with suppress(OSError):
            with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                size = file.tell()
            if size >= self._file_limit:
                self._path.replace(f"{self._path}.1")

    def since(self, offset: int) -> str:
        """As much of it as is still in memory."""
        return self._recent[max(offset - self._start, 0) :].decode(errors="replace")

    def read(self, offset: int | None) -> LogChunk:
        # An offset past the end was given out by an earlier runner.
        if offset is None or offset > self.end:
            start = max(0, len(self._recent) - CHUNK_LIMIT)
            if start:
                start = self._recent.find(b"\n", start, -1) + 1 or start
        else:
            start = max(0, offset - self._start)
        data = bytes(self._recent[start : start + CHUNK_LIMIT])
        # A character that is cut at the end is left for the next read.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        text = decoder.decode(data)
        return LogChunk(text=text, offset=self._start + start + len(data) - len(decoder.getstate()[0]))
