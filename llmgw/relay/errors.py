"""How an exchange fails, towards the upstream and towards the caller."""

import json

Headers = list[tuple[bytes, bytes]]
JSON = b"content-type: application/json\r\n"

_OPENAI = {403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class UpstreamError(Exception):
    """A call got no whole answer. The text says what happened, and holds nothing of the request."""


class Unreachable(UpstreamError):
    """The upstream did no work for the request, which is safe to send elsewhere."""


class Broken(UpstreamError):
    """The request went out, and no whole answer came back."""


class ApiError(Exception):
    """An answer for the caller. It is put into words last, so that each API can have its own shape."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        headers: Headers | None = None,
        retry_after: int | None = None,
        details: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.details = details
        """For Anthropic's clients."""
        self.headers = headers or []
        if retry_after is not None:
            self.headers.append((b"retry-after", b"%d" % retry_after))

    def openai_body(self) -> bytes:
        kind = "server_error" if self.status >= 500 else _OPENAI.get(self.status, "invalid_request_error")
        if self.code == "insufficient_quota":
            kind = self.code
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return json.dumps({"error": error}).encode()

    def anthropic_body(self) -> bytes:
        kind = _ANTHROPIC.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        error: dict[str, object] = {"type": kind, "message": str(self), "code": self.code}
        if self.details:
            error["details"] = self.details
        return json.dumps({"type": "error", "error": error}).encode()

    @property
    def fields(self) -> bytes:
        """The header lines of an answer that holds either body."""
        return JSON + b"".join([b"%b: %b\r\n" % field for field in self.headers])


def too_large(limit: int) -> ApiError:
    size = f"{limit >> 20} MiB" if limit % 2**20 == 0 else f"{limit} bytes"
    return ApiError(413, "request_too_large", f"the request body is over the limit of {size}")
