"""Groups of accounts, and the token budgets that a group, an account or a key can have."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, GetJsonSchemaHandler, model_serializer, model_validator
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema

from llmgw.proto.base import Message, Settings
from llmgw.proto.names import Name, is_one_line
from llmgw.proto.views import Body

Period = Literal["day", "month"]
MOST_TOKENS = 10**15

_FACTORS = {"T": 10**12, "B": 10**9, "M": 10**6, "k": 10**3, "": 1}
_SPELLINGS = {unit.lower(): factor for unit, factor in _FACTORS.items()} | {"g": 10**9}
_BUDGET = re.compile(
    r"([0-9]{1,20}(?:\.[0-9]{1,15})?)\s*([kmbgt]?)\s*(?:tokens\s*)?(?:/|per\s|a\s)\s*(day|month)"
)


class Budget(Settings):
    """So many tokens in each day or month. Files, JSON and the store all hold it as text, such as `500M/month`."""

    tokens: int = Field(ge=0, le=MOST_TOKENS)
    period: Period

    @classmethod
    def parse(cls, text: str) -> "Budget":
        return cls.model_validate(text)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, value: Any) -> Any:
        if isinstance(value, dict | Budget):
            return value
        shown = repr(str(value)[:40])
        if not (match := _BUDGET.fullmatch(str(value).strip().lower())):
            raise ValueError(
                f"{shown} is not a budget; write tokens for a day or a month, such as 500M/month or 200k/day"
            )
        tokens = Decimal(match[1]) * _SPELLINGS[match[2]]
        # In much of the world, 500.000 is half a million.
        if tokens != int(tokens) or ("." in match[1] and not match[2]):
            raise ValueError(
                f"{shown} is not a whole number of tokens; write one such as 500k/day or 1.5M/day"
            )
        if tokens > MOST_TOKENS:
            raise ValueError(f"{shown} is too much; a budget is at most 1000T tokens")
        return {"tokens": int(tokens), "period": match[3]}

    @model_serializer
    def __str__(self) -> str:
        """Exact, with at most two decimals."""
        unit, factor = next(
            (unit, factor)
            for unit, factor in _FACTORS.items()
            if factor == 1 or (self.tokens >= factor and self.tokens * 100 % factor == 0)
        )
        return f"{Decimal(self.tokens) / factor}{unit}/{self.period}"

    @classmethod
    def __get_pydantic_json_schema__(
        cls, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        return {"type": "string", "examples": ["500M/month", "200k/day"]}


def check_group_name(value: str) -> str:
    """Gives the name in the one form in which it is stored. Raises ValueError if no group can have it."""
    name = unicodedata.normalize("NFC", value).strip()
    if not 0 < len(name) <= 200 or not is_one_line(name):
        raise ValueError(
            f"{value[:80]!r} is not a group's name: use 1 to 200 printable characters on one line"
        )
    if name.startswith("(") and name.endswith(")"):
        raise ValueError(
            f"{name[:80]!r} is in brackets, as the rows of reports that are no group are; remove them"
        )
    return name


GroupName = Annotated[str, AfterValidator(check_group_name)]
"""An identity provider's name for a group, as it is: `/hpc/Lab Müller` and `cn=lab,ou=groups` are both names.

Capitals count. Spaces at the ends are dropped, and accents are composed (NFC). A name may hold commas and slashes,
so never split a list of them at commas, nor put one in a URL's path. No name is in round brackets, like `(idle)`.
"""
ModelNames = Annotated[list[Name], Field(min_length=1, max_length=200)]


class Group(Message):
    """Accounts whose keys share a budget, and a list of the models that they may call."""

    name: GroupName
    models: ModelNames | None = None
    """Names or aliases. None allows all."""
    budget: Budget | None = None


class GroupView(Group):
    """A group, and how many accounts are in it."""

    members: int = 0


class OneGroup(Body):
    """A request that only names a group."""

    name: GroupName


class LimitChange(Body):
    """The base of requests in which None leaves a field as it is, and `clear` names the fields to empty."""

    clear: Sequence[str] = ()

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.clear:
            if getattr(self, name) is not None:
                raise ValueError(f"give either a value for {name} or the option that takes it away, not both")
        return self


class GroupChange(LimitChange, OneGroup):
    """A group to add, or what changes about one."""

    models: ModelNames | None = None
    budget: Budget | None = None
    clear: Sequence[Literal["models", "budget"]] = ()
