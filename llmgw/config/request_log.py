"""The `request_log` section of server.yaml."""

from pydantic import Field

from llmgw.proto.base import Settings
from llmgw.proto.units import Duration


class RequestLogSettings(Settings):
    """How much of the request log is kept. Whichever bound is reached first, the oldest rows go."""

    keep: Duration = Field(30 * 86400.0, gt=0)
    """How long a request stays in the log."""
    max_rows: int = Field(12_000_000, ge=0, le=10**10)
    """How many requests the log holds. Those with no valid key get another hundredth, and 100 rows at least. 0 turns
    the log off, and empties it."""

    @property
    def max_strangers(self) -> int:
        return max(self.max_rows // 100, 100) if self.max_rows else 0
