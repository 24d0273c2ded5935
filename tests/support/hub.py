"""A stand-in for the Hugging Face Hub, on loopback.

    with StandInHub() as hub:
        commit = hub.add("org/model", folder)            # again after a change, for a new commit on main
        stall = hub.stall("model.gguf", after=1_000_000)
        ...                                              # run llmgw with `hub.env` in its environment
        stall.reached.wait()                             # that many bytes are sent; no more will be
        stall.release()
        hub.starts("model.gguf")                         # the offset of each download: [0, 1000000]

As on the Hub, weights are served by a redirect to another origin, and listings come in pages.
"""

import hashlib
import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_standin"
_PAGE = 4


@dataclass
class Request:
    path: str
    range: str | None
    authorization: str | None
    to_storage: bool


@dataclass
class Stall:
    after: int
    reached: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)
    cut: bool = False

    def release(self, *, cut=False):
        """Lets stalled downloads go on, or with `cut` drops their connections. Later ones do not stall."""
        self.cut = cut
        self.released.set()


@dataclass
class _Repository:
    folder: Path
    entries: list
    commit: str
    access: str


def _entry(folder, path):
    entry = {"type": "file", "path": path.relative_to(folder).as_posix(), "size": path.stat().st_size}
    with path.open("rb") as file:
        if path.suffix in (".gguf", ".safetensors"):
            return entry | {"oid": "0" * 40, "lfs": {"oid": hashlib.file_digest(file, "sha256").hexdigest()}}
        return entry | {"oid": hashlib.sha1(b"blob %d\0" % entry["size"] + file.read()).hexdigest()}


class StandInHub:
    def __init__(self):
        self.requests: list[Request] = []
        self.honours_range = True
        self.lists_commits = True
        self.keeps_history = False
        """Whether it still answers for a repository's earlier commits."""
        self.delay = 0.0
        """Seconds that it takes to name a commit."""
        self.outage: int | str | None = None
        """A status to answer everything with, or "silent" to answer nothing."""
        self._repositories = {}
        self._commits = {}
        self._stalls = {}
        self._closed = threading.Event()
        self._servers = [ThreadingHTTPServer(("127.0.0.1", 0), _Handler) for _ in range(2)]
        self.url, self._storage = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)
        self.env = {"HF_ENDPOINT": self.url}
        for server in self._servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, name, folder, access="public"):
        """Serves a folder, and returns its commit. A "gated" or "private" repository needs `TOKEN`."""
        entries = [_entry(folder, path) for path in sorted(folder.rglob("*")) if path.is_file()]
        commit = hashlib.sha1(json.dumps(entries).encode()).hexdigest()
        self._repositories[name] = _Repository(folder, entries, commit, access)
        self._commits[name, commit] = self._repositories[name]
        return commit

    def stall(self, name, after):
        """Holds downloads of a file at byte `after`. Reads of its header, which name an end, pass."""
        self._stalls[name] = Stall(after)
        return self._stalls[name]

    def starts(self, name):
        """The offset at which each download of a file of weights began. Reads of its header are left out."""
        ranges = [
            r.range or "bytes=0-" for r in self.requests if r.to_storage and r.path.endswith(f"/{name}")
        ]
        return [int(asked[len("bytes=") : -1]) for asked in ranges if asked.endswith("-")]

    def close(self):
        self._closed.set()
        for stall in self._stalls.values():
            stall.release(cut=True)
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body) if length is None else length,
            **dict(headers),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        with suppress(ConnectionError):
            self.route(self.server.hub, urlsplit(self.path))

    def route(self, hub, url):
        path, authorization = unquote(url.path), self.headers["Authorization"]
        # Judged by the Host header, so that the stand-in can play a proxy in front of itself too.
        to_storage = hub._storage.endswith(f"/{self.headers['Host']}")
        hub.requests.append(Request(path, self.headers["Range"], authorization, to_storage))
        if hub.outage:
            return hub._closed.wait() if hub.outage == "silent" else self.answer(hub.outage)
        match = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path
        )
        name, action, revision, file = map(unquote, match.groups())
        repository = hub._repositories.get(name)
        if hub.keeps_history:
            repository = hub._commits.get((name, revision), repository)
        allowed = to_storage or authorization == f"Bearer {TOKEN}"
        if repository is None or (repository.access == "private" and not allowed):
            return self.answer(404 if allowed else 401, headers={"X-Error-Code": "RepoNotFound"})
        if action == "tree" and revision != "main" and not hub.lists_commits:
            return self.answer(404)
        if revision not in ("main", repository.commit):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            hub._closed.wait(hub.delay)
            return self.answer(200, json.dumps({"sha": repository.commit}).encode())
        if action == "tree":
            start = int(parse_qs(url.query).get("cursor", [0])[0])
            link = {"Link": f'<{hub.url}{url.path}?recursive=true&cursor={start + _PAGE}>; rel="next"'}
            page = json.dumps(repository.entries[start : start + _PAGE]).encode()
            return self.answer(200, page, link if start + _PAGE < len(repository.entries) else {})
        if repository.access == "gated" and not allowed:
            return self.answer(403 if authorization else 401, headers={"X-Error-Code": "GatedRepo"})
        entry = next((entry for entry in repository.entries if entry["path"] == file), None)
        if entry is None:
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        if "lfs" in entry and not to_storage:
            return self.answer(302, headers={"Location": hub._storage + url.path})
        return self.send_file(repository.folder / file, hub._stalls.get(file), hub.honours_range)

    def send_file(self, path, stall, honours_range):
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-")
        position, end = 0, (size := path.stat().st_size)
        if self.headers["Range"] and honours_range:
            position, end = int(asked[1]), min(int(asked[2] or size) + 1, size)
            self.answer(206, b"", {"Content-Range": f"bytes {position}-{end - 1}/{size}"}, end - position)
        else:
            self.answer(200, length=size)
        stalls = stall and not asked[2] and not stall.released.is_set() and stall.after < end
        with path.open("rb") as file:
            file.seek(position)
            self.send_until(file, stall.after if stalls else end)
            if stalls:
                stall.reached.set()
                stall.released.wait()
                if not stall.cut:
                    self.send_until(file, end)

    def send_until(self, file, end):
        while chunk := file.read(max(min(2**20, end - file.tell()), 0)):
            self.wfile.write(chunk)
