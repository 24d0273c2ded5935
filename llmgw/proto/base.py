"""The two kinds of model: what people write, and what programs exchange."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """The base of all that a person writes. An unknown key is a typo, and is refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, defer_build=True)


class Message(BaseModel):
    """The base of all that llmgw writes. Unknown keys are dropped, so that releases understand each other."""

    model_config = ConfigDict(
        extra="ignore", frozen=True, populate_by_name=True, allow_inf_nan=False, defer_build=True
    )
