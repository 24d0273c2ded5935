"""Repositories on the Hugging Face Hub."""

import hashlib
import json
import os
import re
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from llmgw.artifacts import web
from llmgw.artifacts.cache import Cache
from llmgw.artifacts.tree import MAX_FILES, SMALL_LIMIT, Tree, plain_name
from llmgw.proto.weights import SourceFile
from llmgw.util.errors import BadInput, NotFound, Refused, Unavailable

COMMIT = re.compile(r"[0-9a-f]{40}")
_TOKEN_ADVICE = "set HF_TOKEN in the environment of the llmgw server and restart it"


class NotTheHub(Unavailable):
    """Something else answered at the Hub's address."""


class _Large(BaseModel):
    """The digest of a file that the Hub keeps in Git LFS."""

    oid: str


class _Entry(BaseModel):
    """One file or folder, as the Hub's API lists it."""

    type: str
    path: str
    size: int = Field(default=0, ge=0)
    oid: str = ""
    lfs: _Large | None = None


class Hub:
    """Asks the Hugging Face Hub about one revision of one repository."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository, self.revision = repository, revision or "main"
        self.answered = False
        """Whether the Hub itself refused something. A site's firewall answers 403 too."""
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        if not re.fullmatch(r"https?://[^\s/?#]+[^\s?#]*", self._endpoint):
            raise BadInput("HF_ENDPOINT must be an address that starts with https:// or http://")
        self._token = os.environ.get("HF_TOKEN", "").strip()
        # Checked here because httpx would quote a bad header, token and all, in its error.
        if not re.fullmatch(r"[!-~]*", self._token):
            raise BadInput("HF_TOKEN holds characters that no token has; copy it again")
        self.client = web.new_client({"Authorization": f"Bearer {self._token}"} if self._token else None)

    def __enter__(self) -> "Hub":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()

    def raise_for_status(self, response: httpx.Response) -> None:
        if response.history and response.url.netloc != response.history[0].url.netloc:
            # The address that the Hub gave has expired, and asking again gives a new one.
            raise Unavailable(f"the Hub's storage answered {response.status_code} for {self.repository}")
        code, name = response.headers.get("X-Error-Code"), self.repository
        self.answered = code is not None
        if code == "GatedRepo":
            then = "use the account that the server's HF_TOKEN belongs to" if self._token else _TOKEN_ADVICE
            raise Refused(f"{name} is gated; accept its terms on its page on the Hub, and {then}")
        if code == "RevisionNotFound":
            raise NotFound(f"{name} has no revision {self.revision}; use a branch, a tag or a commit")
        if code != "EntryNotFound" and response.status_code in (401, 403, 404):
            then = (
                "check that the server's HF_TOKEN is valid and may read it" if self._token else _TOKEN_ADVICE
            )
            raise NotFound(
                f"the Hub has no {name}@{self.revision} that this server may read "
                f"(HTTP {response.status_code}); check the spelling, and if it is private or gated, {then}"
            )

    def _ask(self, url: str) -> tuple[Any, str | None]:
        """An answer of the API, and the address of its next page."""
        with web.get(self.client, url, self.repository, self.raise_for_status) as response:
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > SMALL_LIMIT:
                    raise self._not_the_hub()
        try:
            return json.loads(body), response.links.get("next", {}).get("url")
        except ValueError:
            raise self._not_the_hub() from None

    def _not_the_hub(self) -> NotTheHub:
        return NotTheHub(
            f"the answer about {self.repository} is not the Hub's; check HF_ENDPOINT and the proxy variables"
        )

    def commit(self) -> str:
        return self._commit_of(self.revision)

    def _commit_of(self, revision: str) -> str:
        revision = quote(revision, safe="")
        answer, _ = self._ask(f"{self._endpoint}/api/models/{self.repository}/revision/{revision}")
        if not isinstance(answer, dict) or not COMMIT.fullmatch(commit := str(answer.get("sha"))):
            raise self._not_the_hub()
        return commit

    def files(self) -> dict[str, _Entry]:
        try:
            return self._list(self.revision)
        except NotFound:
            if self.answered:
                raise
            # A mirror may list only the main branch. That serves if the branch is still at this commit.
            entries = self._list("main")
            if self._commit_of("main") != self.revision:
                raise
            return entries

    def _list(self, revision: str) -> dict[str, _Entry]:
        base = f"{self._endpoint}/api/models/{self.repository}/tree/{revision}"
        entries: list[_Entry] = []
        query = "recursive=true"
        while len(entries) <= MAX_FILES:
            page, following = self._ask(f"{base}?{query}")
            try:
                entries += TypeAdapter(list[_Entry]).validate_python(page)
            except ValidationError:
                raise self._not_the_hub() from None
            if not following or not page:
                return {e.path: e for e in entries if e.type == "file" and plain_name(e.path)}
            # Only the query is taken: a mirror's link names the Hub, and the token must not follow a link.
            query = following.partition("?")[2]
        raise Refused(f"{self.repository} holds over {MAX_FILES:,} files, which is more than llmgw lists")

    def url(self, name: str) -> str:
        return f"{self._endpoint}/{self.repository}/resolve/{self.revision}/{quote(name)}"


class HubTree(Tree):
    """The files of the commit that `hub` names. Those read whole are checked, and kept in the cache."""

    remote = True

    def __init__(self, hub: Hub, cache: Cache) -> None:
        self._hub, self._cache, self._entries = hub, cache, hub.files()
        self._kept: dict[str, str] = {}
        super().__init__(f"hf:{hub.repository}", self._entries.keys())

    def size(self, name: str) -> int:
        return self._entries[name].size

    def _read(self, name: str, start: int, count: int) -> bytes:
        hub = self._hub
        content = b"".join(
            web.read_range(hub.client, hub.url(name), name, hub.raise_for_status, start, start + count)
        )
        if len(content) != count:
            raise Unavailable(f"{name} of {self.label} arrived cut short; try again")
        return content

    def whole(self, name: str) -> bytes:
        if name in self._kept:
            return self._cache.path(self._kept[name]).read_bytes()
        content = super().whole(name)
        entry = self._entries[name]
        if entry.lfs:
            sound = hashlib.sha256(content).hexdigest() == entry.lfs.oid
        else:
            sound = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == entry.oid
        if not sound:
            raise Unavailable(f"{name} of {self.label} arrived with the wrong digest; try again")
        self._kept[name] = self._cache.put(name.rpartition("/")[2], content).sha256
        return content

    def describe(self, name: str) -> SourceFile:
        entry = self._entries[name]
        if entry.lfs:
            return SourceFile(name=name, size=entry.size, sha256=entry.lfs.oid)
        if name not in self._kept:
            self.whole(name)
        return SourceFile(name=name, size=entry.size, sha256=self._kept[name], git_sha1=entry.oid)
