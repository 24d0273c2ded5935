"""Comparing the lists of models that keys, groups and allowances have. Each may name a model in its own way."""

from functools import cached_property

from sqlalchemy import Connection

from llmgw.store import models


class ModelNames:
    """What each name stands for now. The models are read once, and only if names differ as they are written."""

    def __init__(self, db: Connection) -> None:
        self._db = db

    @cached_property
    def _covered_by(self) -> dict[str, set[str]]:
        """Whoever may use a model may use it by any alias, and its adapters. The reverse does not hold."""
        return {
            name: {spec.name, *spec.aliases}
            for spec in models.specs(self._db).values()
            for name in (spec.name, *spec.aliases, *spec.adapters)
        }

    def covers(self, allowed: list[str] | None, name: str) -> bool:
        """None allows all."""
        if allowed is None or name in allowed:
            return True
        return not self._covered_by.get(name, set()).isdisjoint(allowed)

    def within(self, own: list[str] | None, bound: list[str] | None) -> list[str] | None:
        """What both allow, by the names of `own` where it has them."""
        if own is None or bound is None:
            return bound if own is None else own
        kept = [name for name in own if self.covers(bound, name)]
        if kept == own:
            return kept
        return kept + [name for name in bound if self.covers(own, name) and not self.covers(kept, name)]
