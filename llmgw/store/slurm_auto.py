"""What lending by demand remembers between its decisions."""

from pydantic import Field
from sqlalchemy import Connection, select

from llmgw.proto.base import Message
from llmgw.proto.slurm_auto import AutoMemory, Decision
from llmgw.store.database import upsert
from llmgw.store.tables.lending import slurm_auto


class State(Message):
    """The policy's memory, and its latest decisions, newest first."""

    memory: AutoMemory = Field(default_factory=AutoMemory)
    decisions: list[Decision] = Field(default_factory=list)


def state(db: Connection) -> State:
    return State.model_validate(db.scalar(select(slurm_auto.c.state)) or {})


def save(db: Connection, new: State) -> None:
    upsert(db, slurm_auto, {"id": 1}, state=new.model_dump(mode="json"))
