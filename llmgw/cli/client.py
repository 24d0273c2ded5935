"""The admin API's client. It uses `http.client`, which loads fast and knows nothing of proxy variables."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote, urlencode

from llmgw.cli.config import find_config, load_config, read_bytes
from llmgw.proto.address import Address
from llmgw.util.errors import BadInput, LlmgwError, NeedsConsent, NotFound, Refused, Unavailable
from llmgw.util.text import decode

if TYPE_CHECKING:
    import ssl
    from http.client import HTTPConnection

    from pydantic import BaseModel

    from llmgw.proto.actions.action import Action, Answer

R = TypeVar("R", bound="BaseModel")
T = TypeVar("T")

CONNECT_TIMEOUT = 5.0
READ_TIMEOUT = 30.0
WRITE_TIMEOUT = 300.0
"""`apply` waits for the Hub."""

# `ServerConfig`'s defaults. Loading that model would double the time that a listing takes.
DEFAULTS = {"admin_listen": "127.0.0.1:9090", "state_dir": "/var/lib/llmgw"}

_REFUSALS = {kind.http_status: kind for kind in (BadInput, NotFound, NeedsConsent)}
_TOKEN_WAYS = (
    "give it with --token-file FILE or LLMGW_ADMIN_TOKEN, or run as a user who can read admin.token "
    "in the state directory of the server that --config names"
)


def segment(name: str) -> str:
    """A name as one part of a path."""
    return quote(os.fsencode(name), safe="")


def _split(url: str) -> tuple[str, Address, str]:
    """The scheme is empty where none is given."""
    match = re.fullmatch(r"(?i)(?:(https?)://)?([^/@?#]+)((?:/[\w.~%-]*)*)", url.strip(), re.ASCII)
    with suppress(ValueError):
        if match:
            scheme = (match[1] or "").lower()
            address = Address.parse(match[2], {"http": 80, "https": 443, "": 9090}[scheme]).dialable()
            return scheme, address, match[3].rstrip("/").removesuffix("/api/v1")
    raise BadInput("--admin and LLMGW_ADMIN take host:port, or a URL such as http://127.0.0.1:9090")


@dataclass(frozen=True)
class OwnTls:
    """How this machine's own admin listener, which speaks HTTPS, is recognised."""

    address: Address
    trusted: Path
    pinned: bool = False
    """`trusted` is the listener's own certificate, which names the server as other machines know it."""


def _trust(own: OwnTls | None, address: Address) -> "ssl.SSLContext":
    import ssl

    context = ssl.create_default_context()
    if named := os.environ.get("LLMGW_CA"):
        try:
            context = ssl.create_default_context(cafile=named)
        except OSError as error:
            raise BadInput(
                f"cannot use LLMGW_CA, {named} ({_cause(error)}); it names a file with what `llmgw ctl ca` prints"
            ) from None
    # Only root can read these. Anyone else has the machine's authorities and LLMGW_CA.
    with suppress(OSError):
        if own and own.pinned and own.address == address:
            pinned = ssl.create_default_context(cafile=own.trusted)
            pinned.check_hostname = False
            pinned.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            return pinned
        if own:
            context.load_verify_locations(own.trusted)
    return context


class Admin:
    """Calls the admin API. `perform` carries out an action, with a typed request and answer."""

    def __init__(
        self,
        base_url: str,
        token: str,
        *,
        token_source: str = "",
        config: Path | None = None,
        own_tls: OwnTls | None = None,
    ) -> None:
        self._scheme, self._address, self._prefix = _split(base_url)
        if not self._scheme and self._address.is_loopback:
            self._scheme = "https" if own_tls and own_tls.address.port == self._address.port else "http"
        elif not self._scheme and os.environ.get("LLMGW_CA"):
            # Or whoever is on the path could get the token by answering without TLS.
            self._scheme = "https"
        self._own_tls = own_tls
        self._context: ssl.SSLContext | None = None
        self._token = token
        self._token_source = token_source
        self._config = config
        self.flags: list[str] = []
        """The options by which another command reaches the same server."""

    @property
    def base_url(self) -> str:
        return f"{self._scheme or 'http'}://{self._address}{self._prefix}"

    def get(self, path: str, **query: object) -> Any:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        return self._call("GET", f"{path}?{given}" if given else path)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", path, json.dumps({} if body is None else body).encode())

    def delete(self, path: str) -> Any:
        return self._call("DELETE", path)

    def perform(self, action: "Action[R, T]", request: R, *, dry: bool = False) -> "Answer[T]":
        fields = request.model_dump(mode="json", exclude_unset=True)
        path = re.sub(r"\{(\w+)[^}]*\}", lambda part: segment(fields.pop(part[1])), action.path)
        path, query = (f"/dry-run{path}", {}) if dry else (path, {"explain": "true"})
        body = None
        if action.method == "DELETE":
            query |= {name: value for name, value in fields.items() if value is not None}
        else:
            body = json.dumps(fields).encode()
        answer = self._call(action.method, f"{path}?{urlencode(query)}" if query else path, body)
        if not (isinstance(answer, dict) and "summary" in answer and "result" in answer):
            raise Refused(
                f"{self.base_url} took the request, but runs an older release, whose answer this command "
                "cannot read; check the outcome with the server's own `llmgw`"
            )
        return action.answer.model_validate(answer)

    def _blame_config(self) -> None:
        """A misspelt key sends the CLI to the wrong place, and is then the error worth showing."""
        if self._config:
            load_config(self._config)

    def _connect(self) -> "HTTPConnection":
        """Another machine that is named with no scheme gets plain HTTP if it has no TLS, and none is expected."""
        import ssl
        from http.client import HTTPConnection, HTTPSConnection

        if self._scheme != "http":
            self._context = self._context or _trust(self._own_tls, self._address)
            secure = HTTPSConnection(*self._address, timeout=CONNECT_TIMEOUT, context=self._context)
            try:
                secure.connect()
            except ssl.SSLCertVerificationError as error:
                raise Refused(
                    f"the certificate of https://{self._address} is not trusted ({error.verify_message}). With "
                    "`admin_tls: cluster`, set LLMGW_CA to a file with what `llmgw ctl ca` prints on the server, "
                    "and use one of the server's addresses or a name in its `admin_hosts`"
                ) from None
            except ssl.SSLError as error:
                if error.reason not in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                    raise
                if self._scheme:
                    raise Refused(
                        f"{self._address} does not speak HTTPS. Give the server `admin_tls` and run "
                        f"`llmgw server init` there, or use --admin http://{self._address}"
                    ) from None
                self._scheme = "http"
            else:
                self._scheme = "https"
                return secure
        plain = HTTPConnection(*self._address, timeout=CONNECT_TIMEOUT)
        plain.connect()
        return plain

    def _exchange(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        from http.client import HTTPException

        try:
            connection = self._connect()
        except (OSError, UnicodeError) as error:
            self._blame_config()
            raise Unavailable(
                f"no server answers at {self.base_url} ({_cause(error)}); start one with `llmgw up`, "
                "`llmgw server run` or `systemctl start llmgw-server`, or name yours with --config or --admin"
            ) from None
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            connection.sock.settimeout(READ_TIMEOUT if method == "GET" else WRITE_TIMEOUT)
            # A server that refuses a request may hang up before it has read the body. Its answer says why.
            with suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, f"{self._prefix}/api/v1/{path.lstrip('/')}", body, headers)
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, HTTPException) as error:
            advice = "try again" if method == "GET" else "the request may have taken effect, so check first"
            if self._scheme == "http" and isinstance(error, ConnectionResetError):
                advice += ". If the server has `admin_tls`, use https://"
            raise Unavailable(f"{self.base_url} gave no answer ({_cause(error)}); {advice}") from None
        finally:
            connection.close()

    def _call(self, method: str, path: str, body: bytes | None = None) -> Any:
        status, content = self._exchange(method, path, body)
        try:
            answer = json.loads(content)
        except ValueError:
            answer = None
        if 200 <= status < 300 and answer is not None:
            return answer
        if status == 401:
            self._blame_config()
            source = f" from {self._token_source}" if self._token_source else ""
            if self._token.startswith("llmgw-pat-") and isinstance(answer, dict):
                raise Refused(f"{self.base_url} refused the token{source}: {answer.get('error')}")
            raise Refused(f"{self.base_url} refused the admin token{source}; {_TOKEN_WAYS}")
        text = answer.get("error") if isinstance(answer, dict) else None
        if isinstance(text, str):
            kind = Unavailable if status >= 500 else _REFUSALS.get(status, Refused)
            raise kind(text)
        if status >= 500:
            raise Unavailable(f"{self.base_url} failed with status {status}; see the server's log")
        self._blame_config()
        raise Refused(
            f"{self.base_url} does not answer like llmgw's admin API (status {status}); "
            "use the address of admin_listen, which is not the gateway's"
        )


def _cause(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).strip()[:200]


def _checked(token: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1024}", token.strip()):
        raise BadInput(f"{source} does not hold an admin token, which is one word; {_TOKEN_WAYS}")
    return token.strip()


def _read_token(path: Path, failure: type[LlmgwError], if_missing: str = "") -> str:
    try:
        with path.open("rb") as file:
            content = file.read(4096)
    except (OSError, ValueError) as error:
        more = if_missing if isinstance(error, FileNotFoundError) else ""
        raise failure(
            f"cannot read the admin token in {path} ({_cause(error)}); {_TOKEN_WAYS}{more}"
        ) from None
    return _checked(decode(content), str(path))


def _where(config: Path | None) -> tuple[str, Path, OwnTls | None]:
    """The admin address, the token's file and its TLS. The rest of the file is checked only if something fails."""
    values, entries = dict(DEFAULTS), {}
    if config:
        from llmgw.config.yamltree import read_tree

        tree = read_tree(read_bytes(config), str(config))
        entries = tree.value if isinstance(tree.value, dict) else {}
        values |= {key: entries[key].data() for key in values if key in entries and not entries[key].is_null}
    # TypeError, AttributeError: a list where text belongs. RuntimeError: `~nobody-here`.
    with suppress(ValueError, TypeError, AttributeError, RuntimeError):
        state = (config.absolute().parent if config else Path()) / Path(values["state_dir"]).expanduser()
        if "admin_tls" not in entries:
            return str(Address.parse(values["admin_listen"])), state / "admin.token", None
    settings, own_tls = load_config(config), None
    address = Address.parse(settings.admin_listen).dialable()
    if settings.admin_tls == "cluster":
        own_tls = OwnTls(address, settings.authority_certificate)
    elif settings.admin_tls is not None and settings.admin_tls != "off":
        own_tls = OwnTls(address, settings.admin_tls.certificate, pinned=True)
    return settings.admin_listen, settings.admin_token_file, own_tls


def connect(config: Path | None = None, admin: str | None = None, token_file: Path | None = None) -> Admin:
    address = admin or os.environ.get("LLMGW_ADMIN", "")
    token, source = "", "LLMGW_ADMIN_TOKEN"
    if token_file:
        token, source = _read_token(token_file, BadInput), str(token_file)
    elif (value := os.environ.get(source, "")).startswith(("/", "./")):
        token = _read_token(Path(value), BadInput)
    elif value:
        token = _checked(value, source)

    used = None if address and token else find_config(config)
    if token and used and os.access(used, os.F_OK) and not os.access(used, os.R_OK):
        raise BadInput(f"permission denied for {used}; name the server with --admin or LLMGW_ADMIN instead")
    listen, kept, own_tls = _where(used)
    if address and token and not address.lower().startswith("http://"):
        # The file is not needed then, but on the server's machine it says which certificate to trust.
        with suppress(LlmgwError):
            own_tls = _where(find_config(config))[2]
    if not token:
        try:
            start = ". If no server has run yet, start one with `llmgw up`"
            token, source = _read_token(kept, Refused, start), str(kept)
        except LlmgwError:
            load_config(used)
            raise
    client = Admin(address or listen, token, token_source=source, config=used, own_tls=own_tls)
    for flag, given in (("--config", config), ("--admin", admin), ("--token-file", token_file)):
        client.flags += [flag, str(given)] if given else []
    return client
