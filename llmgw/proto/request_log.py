"""The request log, as the admin API is asked for it and shows it. Moments are seconds since the epoch."""

import re
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from llmgw.proto.base import Message, Settings
from llmgw.proto.log_batch import GapCause

MOST_LISTED = 1000


def _check_id(text: str) -> str:
    if not (found := re.fullmatch(r"(?:(?:x-)?request-id: *)?(?:req_)?([0-9a-f]{24})", text.strip().lower())):
        raise ValueError("give the answer's header x-request-id, which is req_ and 24 hexadecimal digits")
    return f"req_{found[1]}"


RequestId = Annotated[str, AfterValidator(_check_id)]
_Moment = Annotated[float, Field(ge=0, lt=2**38)]
# PostgreSQL refuses a NUL in any text.
_Name = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]+$")]


class RequestQuery(Settings):
    """Chooses which requests to list."""

    # Built late, it makes pydantic warn about FastAPI's alias for it.
    model_config = ConfigDict(defer_build=False)

    id: RequestId | None = Field(None, description="An answer's `x-request-id`.")
    account: _Name | None = None
    key: _Name | None = Field(None, description="Its name.")
    model: _Name | None = None
    status: int | None = Field(None, ge=100, le=999)
    failed: bool = Field(False, description="Only those with a status of 400 or more.")
    since: _Moment | None = Field(None, description="Seconds since the epoch, inclusive.")
    until: _Moment | None = Field(None, description="Seconds since the epoch, exclusive.")
    before: RequestId | None = Field(None, description="Only those that came before this one: the next page.")
    limit: int = Field(100, ge=1, le=MOST_LISTED)


class RequestView(Message):
    """What happened to one request."""

    id: str
    at: float
    """When it arrived."""
    key: str | None
    """Its name."""
    account: str | None
    model: str | None
    """Null if it named none that exists."""
    api: str | None
    """Its path after `/v1`, such as `/chat/completions`."""
    replica: str | None
    """The last replica or endpoint that was chosen for it."""
    status: int
    """As in HTTP. A stream that ends in an error has that error's, and 499 means that the client left."""
    error: str | None
    """The error's code."""
    detail: str | None
    """What the error means, and how a backend failed."""
    retries: int
    continued: bool
    """Its stream was cut, and went on at another replica."""
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    queue_ms: float
    first_token_ms: float | None
    total_ms: float


class GapView(Message):
    """Counts the requests that the log lacks for one cause."""

    cause: GapCause
    since: float
    until: float
    requests: int


class Coverage(Message):
    """Says what the log cannot tell about a period."""

    on: bool
    oldest: float | None
    """When its oldest request arrived."""
    gaps: list[GapView]
    notes: list[str]
    """The same, in sentences."""
