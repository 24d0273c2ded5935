"""What has been spent of token budgets, as servers and gateways tell each other and as people see it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, computed_field

from llmgw.proto.base import Message
from llmgw.proto.groups import Period
from llmgw.proto.traffic import Tally

PayerKind = Literal["group", "account", "key"]
BudgetState = Literal["ok", "low", "spent"]
PERIODS: tuple[Period, ...] = ("day", "month")
LOW = 0.9
"""From this share on, a budget is shown as nearly spent."""
COUNTS_AT_ONCE = 1000
"""In one message, so that neither a gateway's requests nor the store's writers wait long for it."""

PeriodName = Annotated[str, Field(pattern=r"^[0-9]{4}-[0-9]{2}(-[0-9]{2})?$")]
"""`2026-03` or `2026-03-01`, in UTC."""


def period_name(period: Period, moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%d" if period == "day" else "%Y-%m")


def is_over(name: str, moment: float) -> bool:
    return name < period_name("day", moment)[: len(name)]


def renewal(period: Period, moment: float) -> float:
    """When the period that holds `moment` ends."""
    midnight = datetime.fromtimestamp(moment, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "day":
        return (midnight + timedelta(days=1)).timestamp()
    return (midnight.replace(day=1) + timedelta(days=31)).replace(day=1).timestamp()


def format_renewal(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M} UTC"


class Payers(NamedTuple):
    """Names the three that a key's tokens are counted for. Each name is the same for as long as its holder is."""

    key: str
    account: str | None
    group: str | None

    @classmethod
    def of(cls, key: str, account: str | None, former_holders: int | None, group: str | None) -> "Payers":
        """A key goes by its name, so making it again renews nothing. A login's next holder starts afresh."""
        holder = cls.account_named(account, former_holders or 0) if account else None
        return cls(f"key:{key}/{holder or ''}", holder, cls.group_named(group) if group else None)

    @staticmethod
    def account_named(login: str, former_holders: int) -> str:
        return f"account:{login}#{former_holders}"

    @staticmethod
    def group_named(name: str) -> str:
        return f"group:{name}"


class KeyBudget(Message):
    """Tells gateways one of the budgets that hold for a key."""

    payer: str
    title: str
    """Whose it is, for a client's eyes."""
    tokens: int
    period: Period


class OwnCount(NamedTuple):
    """What one gateway has counted for one payer in one period."""

    period: PeriodName
    payer: str
    spent: Tally
    """Since the period began, so it does no harm to hear it twice or late."""
    held: Tally
    """For its open requests."""


class GatewayCounts(Message):
    """A gateway's counts that have changed. With none, it says that the gateway is still there."""

    source: str = Field(min_length=1, max_length=64)
    """Stands for one gateway, across its workers and restarts."""
    counts: list[OwnCount] = Field(default_factory=list, max_length=COUNTS_AT_ONCE)


class ClusterCount(NamedTuple):
    """What the store has for one payer in one period, as one gateway is told it."""

    period: str
    payer: str
    own: int
    """Spent at that gateway."""
    others: int
    others_held: int


class ClusterCounts(Message):
    """A piece of all the counts, or of those that have changed."""

    gateways: int = Field(ge=1)
    """How many share what is left."""
    counts: list[ClusterCount] = Field(default_factory=list)
    completes: bool = False
    """It is the last piece of all the counts. Whatever the stream has not named by now is at zero."""


class BudgetStatus(Message):
    """A budget, and how much of it is spent in the present period."""

    kind: PayerKind
    name: str
    account: str | None = None
    """Whose the key is."""
    tokens: int
    period: Period
    spent: int
    renews_at: float

    @computed_field  # type: ignore[prop-decorator]
    @property
    def left(self) -> int:
        return max(self.tokens - self.spent, 0)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def state(self) -> BudgetState:
        if not self.left:
            return "spent"
        return "low" if self.spent >= LOW * self.tokens else "ok"
