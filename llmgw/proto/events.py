"""Who changed what, and what the system saw happen."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from llmgw.proto.base import Message, Settings

SYSTEM = "llmgw"
"""The author of what llmgw does or notices by itself."""
MOST_LISTED = 1000
EventKind = Literal["audit", "system"]
_Id = Annotated[int, Field(ge=0, lt=2**63)]
_Moment = Annotated[float, Field(allow_inf_nan=False)]
# PostgreSQL refuses a NUL in any text.
_Name = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]


class EventView(Message):
    """One entry of the event log."""

    id: int
    """Rises in the order of the commits."""
    at: float
    kind: EventKind
    author: str
    what: str
    nodes: list[str]
    model: str | None


class EventQuery(Settings):
    """Chooses which events to list."""

    # Built late, it makes pydantic warn about FastAPI's alias for it.
    model_config = ConfigDict(defer_build=False)

    node: _Name | None = None
    model: _Name | None = None
    author: _Name | None = None
    kind: EventKind | None = None
    since: _Moment | None = Field(None, description="Seconds since the epoch, inclusive.")
    until: _Moment | None = Field(None, description="Seconds since the epoch, exclusive.")
    before: _Id | None = Field(None, description="Only events with a lower id: the next page back.")
    after: _Id | None = Field(None, description="The first events with a higher id, in place of the newest.")
    limit: int = Field(100, ge=1, le=MOST_LISTED)
