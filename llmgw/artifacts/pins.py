"""Fixes which bytes a source means. The Hub's answers are kept, so that a site can apply its models offline."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import product
from typing import Any, TypeVar

from llmgw.artifacts import child, web
from llmgw.artifacts.cache import Cache, key_of
from llmgw.artifacts.hub import COMMIT, Hub, NotTheHub
from llmgw.artifacts.progress import with_heartbeats
from llmgw.proto.weights import Adapter, Selection, Source, Weights
from llmgw.util.errors import BadInput, LlmgwError, Refused, Unavailable

log = logging.getLogger(__name__)

PIN_SECONDS = 120.0
COMMIT_SECONDS = 60.0
"""How long the Hub may take to name a branch's commit."""
RETRY_WAITS = (0.25, 1.0, 2.0)
_RETRY_FOR = 8.0
"""An attempt that has failed only after this long met no short fault."""

CHILD = "llmgw.artifacts.weights_child"
# Raise it when a pin says more than it did, so that sources are read again.
_VERSION = 3
_LAST_RELEASES_VERSION = 2
_PROBE_SECONDS = 10.0

_Pin = TypeVar("_Pin", Weights, Adapter)


class _NoAnswer(Exception):
    """There is no way to the Hub from here, so an earlier pin may stand in."""

    def __init__(self, cause: LlmgwError) -> None:
        self.cause = cause


def parse(text: str) -> Source:
    try:
        return Source.parse(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")


def pin(
    cache: Cache, kind: type[_Pin], text: str, selection: Selection, warn: Callable[[str], None] = log.warning
) -> _Pin:
    """Refuses a source that cannot be served. Downloads no weights."""
    source = parse(text)
    if source.scheme != "hf":
        return _examine(cache, kind, text, selection)
    source = source._replace(quant=source.quant.upper() if source.quant else None)
    last = cache.recall("pins", _key(kind, source, selection), kind)
    if last and (offline() or COMMIT.fullmatch(source.revision or "")):
        return last
    earlier = last or next(_other_selections(cache, kind, source, selection), None)
    old = None
    if earlier is None and kind is Weights:
        old = cache.recall("pins", _last_releases_key(source), Weights)
    try:
        if offline():
            raise _NoAnswer(
                Refused(
                    f"{text} is not in the cache and HF_HUB_OFFLINE is set; unset it, or `llmgw prefetch`"
                )
            )
        commit = _commit(source)
    except _NoAnswer as no_answer:
        if old:
            earlier = kind.model_validate(_ask(cache, text, "refresh", weights=old.model_dump()))
        if earlier is None or (old and selection.code and _lacks_code(earlier)):
            raise no_answer.cause from None
        if not offline() and not COMMIT.fullmatch(source.revision or ""):
            warn(
                f"the Hub cannot be reached, so {text} stays at the cached commit, {earlier.source}, which "
                f"may be old: {no_answer.cause}"
            )
        return earlier
    at_commit = source._replace(revision=commit)
    pinned = cache.recall("pins", _key(kind, at_commit, selection), kind)
    if pinned is None:
        quant = f":{source.quant}" if source.quant else ""
        pinned = _examine(cache, kind, f"hf:{source.location}@{commit}{quant}", selection)
        cache.remember("pins", _key(kind, at_commit, selection), pinned)
    cache.remember("pins", _key(kind, source, selection), pinned)
    return pinned


def still_offered(sources: Sequence[str]) -> set[str]:
    """Those of these pinned sources that the Hub would let this server download now. The first are asked first."""
    if offline() or not sources:
        return set()
    pool = ThreadPoolExecutor(8)
    asked = {pool.submit(_is_offered, text): text for text in sources}
    answered, _ = wait(asked, _PROBE_SECONDS)
    pool.shutdown(wait=False, cancel_futures=True)
    return {asked[each] for each in answered if each.result()}


def _is_offered(text: str) -> bool:
    def read_a_byte(hub: Hub) -> bool:
        # Anyone may list a gated repository, so only a download shows that the token still opens it.
        files = hub.files()
        name = max(files, key=lambda name: files[name].size, default="")
        return bool(
            name and list(web.read_range(hub.client, hub.url(name), name, hub.raise_for_status, 0, 1))
        )

    try:
        source = parse(text)
        with Hub(source.location, source.revision) as hub:
            return with_heartbeats(lambda: read_a_byte(hub), _within(_PROBE_SECONDS, "the Hub"))
    except LlmgwError:
        return False


def _commit(source: Source) -> str:
    with Hub(source.location, source.revision) as hub:
        try:
            return with_heartbeats(lambda: _commit_through_faults(hub), _within(COMMIT_SECONDS, "the Hub"))
        except LlmgwError as error:
            # A site's firewall refuses the connection, or answers in the Hub's place.
            cut_off = isinstance(error, web.Unreachable | NotTheHub | Refused)
            # A commit's files never change, so its earlier pin holds whatever the Hub says today.
            if (cut_off and not hub.answered) or COMMIT.fullmatch(source.revision or ""):
                raise _NoAnswer(error) from None
            if isinstance(error, Unavailable):
                raise Unavailable(
                    f"{error}. To apply without the Hub, name a cached commit, as in "
                    f"hf:{source.location}@COMMIT, or set HF_HUB_OFFLINE=1 for the server"
                ) from None
            raise


def _commit_through_faults(hub: Hub) -> str:
    began = time.monotonic()
    for seconds in RETRY_WAITS:
        try:
            return hub.commit()
        except Unavailable:
            if time.monotonic() - began > _RETRY_FOR:
                raise
            time.sleep(seconds)
    return hub.commit()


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
