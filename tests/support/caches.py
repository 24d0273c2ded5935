"""Copies of the cache that the tests share, taken while other tests write to it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def copy_finished(cache, target, folders=("notes", "blobs"), but=()):
    """Notes come first, since a note is written after the blobs that it names."""
    for folder in folders:
        for parent, _, names in os.walk(cache / folder):
            copy = target / Path(parent).relative_to(cache)
            copy.mkdir(parents=True, exist_ok=True)
            for name in names:
                # A file whose name starts with a dot is being written, and an old bundle may go at any time.
                if not name.startswith(".") and name not in but:
                    with suppress(FileNotFoundError):
                        _link(Path(parent, name), copy / name)


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
