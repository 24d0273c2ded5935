"""Fixes which bytes a source means. The Hub's answers are kept, so that a site can apply its models offline."""

import os
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, TypeVar

from llmgw.artifacts import child
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.hub import COMMIT, Hub
from llmgw.artifacts.progress import patiently
from llmgw.proto.errors import BadInput, LlmgwError, Refused, Unavailable
from llmgw.proto.weights import Adapter, Selection, Source, Weights

PIN_SECONDS = 120.0
FALL_BACK_SECONDS = 3.0
"""How long the Hub may take to name a branch's commit, when the cache has an earlier answer."""

CHILD = "llmgw.artifacts.weights_child"
# Raise it when a pin says more than it did, so that sources are read again.
_VERSION = 3
_LAST_RELEASES_VERSION = 2

_Pin = TypeVar("_Pin", Weights, Adapter)


class _NoAnswer(Exception):
    """The Hub could not be asked, so an earlier pin may stand in."""

    def __init__(self, cause: LlmgwError) -> None:
        self.cause = cause


def parse(text: str) -> Source:
    try:
        return Source.parse(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def pin(cache: Cache, kind: type[_Pin], text: str, selection: Selection) -> _Pin:
    """Refuses a source that cannot be served. Downloads no weights."""
    source = parse(text)
    if source.scheme != "hf":
        return _examine(cache, kind, text, selection)
    source = source._replace(quant=source.quant.upper() if source.quant else None)
    last = cache.recall("pins", _key(kind, source, selection), kind)
    offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    if last and (offline or COMMIT.fullmatch(source.revision or "")):
        return last
    earlier = last or next(_other_selections(cache, kind, source, selection), None)
    old = None
    if earlier is None and kind is Weights:
        old = cache.recall("pins", _last_releases_key(source), Weights)
    try:
        if offline:
            raise _NoAnswer(
                Refused(
                    f"{text} is not in the cache and HF_HUB_OFFLINE is set; unset it, or `llmgw prefetch`"
                )
            )
        commit = _commit(source, FALL_BACK_SECONDS if earlier or old else PIN_SECONDS)
    except _NoAnswer as no_answer:
        if old:
            earlier = kind.model_validate(_ask(cache, text, "refresh", weights=old.model_dump()))
        if earlier is None or (old and selection.code and _lacks_code(earlier)):
            raise no_answer.cause from None
        return earlier
    at_commit = source._replace(revision=commit)
    pinned = cache.recall("pins", _key(kind, at_commit, selection), kind)
    if pinned is None:
        quant = f":{source.quant}" if source.quant else ""
        pinned = _examine(cache, kind, f"hf:{source.location}@{commit}{quant}", selection)
        cache.remember("pins", _key(kind, at_commit, selection), pinned)
    cache.remember("pins", _key(kind, source, selection), pinned)
    return pinned


def _commit(source: Source, seconds: float) -> str:
    with Hub(source.location, source.revision) as hub:
        try:
            return patiently(hub.commit, _within(seconds, "the Hub"))
        except LlmgwError as error:
            # A commit's files never change, so its earlier pin holds whatever the Hub says today.
            if hub.answered and not COMMIT.fullmatch(source.revision or ""):
                raise
            raise _NoAnswer(error) from None


def _key(kind: type[_Pin], source: Source, selection: Selection) -> str:
    revision = source.revision or "main"
    return key_of(kind.__name__, source.location, revision, source.quant, selection.model_dump(), _VERSION)


def _last_releases_key(source: Source) -> str:
    return key_of(source.location, source.revision or "main", source.quant, _LAST_RELEASES_VERSION)


def _other_selections(cache: Cache, kind: type[_Pin], source: Source, wanted: Selection) -> Iterator[_Pin]:
    """Pins made for other engines. Most repositories hold one format, so they name the same files."""
    # A pin with the repository's code never stands in for one without it.
    for code, gguf, mistral_format in product((wanted.code, False), (True, False), (True, False)):
        other = Selection(code=code, gguf=gguf, mistral_format=mistral_format)
        found = cache.recall("pins", _key(kind, source, other), kind) if other != wanted else None
        if found and not (wanted.code and _lacks_code(found)):
            yield found


def _lacks_code(pinned: Weights | Adapter) -> bool:
    has_code = any(file.name.endswith(".py") for file in pinned.files)
    return isinstance(pinned, Weights) and pinned.own_code is not None and not has_code


def _examine(cache: Cache, kind: type[_Pin], text: str, selection: Selection) -> _Pin:
    task = "adapter" if kind is Adapter else "model"
    return kind.model_validate(_ask(cache, text, task, source=text, selection=selection.model_dump()))


def _ask(cache: Cache, text: str, task: str, **details: object) -> Any:
    request = {"do": task, "cache": str(cache.root), **details}
    return child.run(CHILD, request, f"reading {text}", _within(PIN_SECONDS, text))


def _within(seconds: float, what: str) -> Callable[..., None]:
    deadline = time.monotonic() + seconds

    def check(*_: object) -> None:
        if time.monotonic() > deadline:
            raise Unavailable(f"{what} did not answer within {seconds:g} s; check the network and try again")

    return check
