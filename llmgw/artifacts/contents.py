"""What a server has filled its cache for. These records are with its state, and outlive a model's deletion."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.layout import FileSet
from llmgw.proto.base import Message
from llmgw.proto.files import Blob
from llmgw.util.files import explained

_KIND = "contents"
DIGEST = re.compile(r"\b[0-9a-f]{64}\b")


class Contents(Message):
    """Records which cached files came from one source, so that pruning can tell what they are."""

    source: str
    blobs: list[Blob]
    original: FileSet | None = None
    """The local files that the blobs were copied or converted from."""
    engine: tuple[str, str] | None = None
    """For an engine's packages, its name and version."""

    @property
    def key(self) -> str:
        return key_of(self.model_dump(mode="json", exclude={"original": {"converted_size"}}))


class Note(NamedTuple):
    """One of the cache's other notes, with the digests that it mentions."""

    kind: str
    digests: set[str]
    fields: dict[str, Any]
    """Empty if the note is damaged."""


def record(cache: Cache, contents: Contents) -> None:
    (cache.kept or cache).remember(_KIND, contents.key, contents)


def recorded(cache: Cache) -> list[Contents]:
    found = []
    with explained(cache.root):
        for file in sorted((cache.kept or cache).root.glob(f"notes/{_KIND}/*.json")):
            with suppress(ValidationError, FileNotFoundError):
                found.append(Contents.model_validate_json(file.read_bytes()))
    return found


def forget(cache: Cache, contents: Contents) -> None:
    with explained(cache.root):
        ((cache.kept or cache).root / "notes" / _KIND / f"{contents.key}.json").unlink(missing_ok=True)


def other_notes(cache: Cache) -> Iterator[Note]:
    """They tell where the files came from that `prefetch`, release 0.1.0 or another cluster put here."""
    for file in sorted(cache.root.glob("notes/*/*.json")):
        if file.parent.name == _KIND:
            continue
        text, fields = "", None
        with explained(file), suppress(FileNotFoundError, ValueError):
            text = file.read_text(errors="replace")
            fields = json.loads(text)
        yield Note(file.parent.name, set(DIGEST.findall(text)), fields if isinstance(fields, dict) else {})
