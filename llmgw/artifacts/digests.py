"""Reads files to see whether they still have their digests. The runner uses it too, so it imports little."""

import errno
import hashlib
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

from llmgw.util.files import CHUNK

_MOST_THREADS = 8
_BEAT_SECONDS = 0.2


class _Abandoned(Exception):
    """Ends a reading thread whose result is no longer wanted."""


def damaged(files: Mapping[Path, str], progress: Callable[[int], None]) -> list[Path]:
    """The files that differ from their sha256, are gone, or lie on a bad block.

    `progress` is called on the caller's thread with the bytes read so far, and cancels by raising.
    """
    done, abandoned = dict.fromkeys(files, 0), threading.Event()

    def is_sound(path: Path) -> bool:
        digest = hashlib.sha256()
        try:
            with path.open("rb", buffering=0) as file:
                while chunk := file.read(CHUNK):
                    if abandoned.is_set():
                        raise _Abandoned
                    digest.update(chunk)
                    done[path] += len(chunk)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EIO, errno.EBADMSG):
                return False
            raise
        return digest.hexdigest() == files[path]

    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
    try:
        checks = {path: pool.submit(is_sound, path) for path in files}
        running = set(checks.values())
        while running:
            ended, running = wait(running, _BEAT_SECONDS, FIRST_EXCEPTION)
            for check in ended:
                check.result()
            if running:
                progress(sum(done.values()))
        return [path for path, check in checks.items() if not check.result()]
    finally:
        abandoned.set()
        pool.shutdown(wait=False, cancel_futures=True)
