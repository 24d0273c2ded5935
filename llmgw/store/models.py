"""Models, and the versions of each that replicas run."""

import json
import time
from collections.abc import Iterable
from typing import Any

from sqlalchemy import JSON, Connection, Row, bindparam, delete, func, insert, select, update

from llmgw.proto.base import Message
from llmgw.proto.models import ModelSpec
from llmgw.proto.weights import Weights
from llmgw.store import groups, routes, wakeups
from llmgw.store.database import find, upsert
from llmgw.store.parsed import ParseCache, once_a_reading, unparsed
from llmgw.store.tables import model_versions, models, replicas
from llmgw.store.tables.traffic import scaling
from llmgw.store.wakeups import Changed
from llmgw.util.errors import NotFound, did_you_mean


class Placement(Message):
    """What the last plan made of a model."""

    unplaced: int = 0
    why: str = ""
    waits: bool = False
    """Replicas are stopping, and will make room."""
    needs_consent: bool = False


class Model(Message):
    """A model as it is stored: what the operator wants, and how its rollout stands."""

    name: str
    spec: ModelSpec
    version: int
    previous: int | None
    """The last other version that served: what a rollback returns to."""
    may_interrupt: bool
    made_room: bool
    """An old replica was stopped for its update, so it has the first pick of the room."""
    deleted: bool
    failures: int
    """Replicas of this version that failed since one last served."""
    placement: Placement | None
    """None until a plan has seen the latest change."""
    author: str
    created_at: float
    updated_at: float
    scaled_to: int | None = None
    """What its load calls for, if it has a range."""

    @property
    def wanted(self) -> int:
        if self.deleted:
            return 0
        limits, least = self.spec.range, self.spec.wanted
        return min(max(self.scaled_to or 0, least), limits.max) if limits else least


class Version(Message):
    """One version of a model: the spec and the weights that its replicas run."""

    model: str
    version: int
    spec: ModelSpec
    weights: Weights | None
    served: bool


# Built once: building a query costs several times what running it does.
_EVERY = (
    select(models, scaling.c.replicas.label("scaled_to"))
    .outerjoin(scaling, scaling.c.model == models.c.name)
    .order_by(models.c.name)
)
_ONE = _EVERY.where(models.c.name == bindparam("which"))
_CHANGE = update(models).where(models.c.name == bindparam("which"))
_VERSION = select(model_versions).filter_by(model=bindparam("which"), version=bindparam("number"))
_LAST_VERSION = select(func.max(model_versions.c.version)).filter_by(model=bindparam("which"))
_NO_RANGE = delete(scaling).filter_by(model=bindparam("which"))


def _find(db: Connection, *conditions: Any) -> list[Model]:
    return find(db, Model, _EVERY.where(*conditions))


@once_a_reading
def every(db: Connection) -> list[Model]:
    """With the deleted ones whose replicas have yet to stop."""
    return _find(db, ~models.c.deleted | models.c.name.in_(select(replicas.c.model)))


def specs(db: Connection) -> dict[str, ModelSpec]:
    """Of those that are not deleted, by name."""
    return {model.name: model.spec for model in _find(db, ~models.c.deleted)}


def with_range(db: Connection) -> list[Model]:
    return _find(db, scaling.c.model.is_not(None))


def names(db: Connection) -> frozenset[str]:
    return frozenset(db.scalars(select(models.c.name).filter_by(deleted=False)))


def get(db: Connection, name: str) -> Model | None:
    """Deleted or not."""
    return next(iter(find(db, Model, _ONE, which=name)), None)


def require(db: Connection, name: str) -> Model:
    model = get(db, name)
    if model is None or model.deleted:
        near = did_you_mean(name, names(db))
        raise NotFound(f"there is no model {name!r}{near}; `llmgw ctl models` lists them")
    return model


def version(db: Connection, model: str, number: int) -> Version:
    row = db.execute(_VERSION, {"which": model, "number": number}).mappings().one()
    return Version.model_validate(dict(row))


@once_a_reading
def current_versions(db: Connection) -> dict[str, Version]:
    current = (models.c.name == model_versions.c.model) & (models.c.version == model_versions.c.version)
    rows = db.execute(select(model_versions).join(models, current)).mappings()
    return {row["model"]: Version.model_validate(dict(row)) for row in rows}


def _parse_version(row: Row[Any]) -> Version:
    texts = {name for name in row._fields if isinstance(model_versions.c[name].type, JSON)}
    return Version.model_validate(
        {
            name: json.loads(value) if name in texts and value else value
            for name, value in row._asdict().items()
        }
    )


_versions = ParseCache(_parse_version)


def all_versions(db: Connection) -> dict[tuple[str, int], Version]:
    """By model and number. One that has not changed is the same object as last time."""
    rows = {f"{row.version}/{row.model}": row for row in db.execute(select(*unparsed(model_versions)))}
    _versions.keep_only(rows)
    return {(row.model, row.version): _versions.of(id, row) for id, row in rows.items()}


def _stored(spec: ModelSpec, *, without: set[str] | None = None) -> dict[str, Any]:
    return spec.model_dump(mode="json", exclude_none=True, exclude=without)


def add_version(db: Connection, spec: ModelSpec, weights: Weights | None) -> int:
    number = (db.scalar(_LAST_VERSION, {"which": spec.name}) or 0) + 1
    row = {"model": spec.name, "version": number, "spec": _stored(spec, without={"api_key"}), "served": False}
    db.execute(insert(model_versions), row | {"weights": weights and weights.model_dump(mode="json")})
    return number


def set_weights(db: Connection, model: str, number: int, weights: Weights) -> None:
    this_version = update(model_versions).filter_by(model=model, version=number)
    db.execute(this_version.values(weights=weights.model_dump(mode="json")))


def _other_names(spec: ModelSpec, deleted: bool) -> tuple[set[str], set[str]]:
    return (set(), set()) if deleted else (set(spec.aliases), set(spec.adapters))


def save(
    db: Connection,
    spec: ModelSpec,
    number: int,
    author: str,
    *,
    deleted: bool = False,
    may_interrupt: bool = False,
) -> None:
    """Stores what the operator wants. Earlier failures are forgotten, so the change is tried at once."""
    earlier, now, previous = get(db, spec.name), time.time(), None
    if earlier and not earlier.deleted and not deleted:
        leaves_a_good_one = number != earlier.version and version(db, spec.name, earlier.version).served
        previous = earlier.version if leaves_a_good_one else earlier.previous
        previous = None if previous == number else previous
        may_interrupt = may_interrupt or (earlier.may_interrupt and number == earlier.version)
    upsert(
        db,
        models,
        {"name": spec.name},
        spec=_stored(spec, without={"api_key", "env"} if deleted else None),
        version=number,
        previous=previous,
        may_interrupt=may_interrupt,
        made_room=bool(earlier and earlier.made_room),
        deleted=deleted,
        placement=None,
        failures=0,
        author=author,
        created_at=earlier.created_at if earlier and not earlier.deleted else now,
        updated_at=now,
    )
    if spec.range and not deleted:
        # Applying a file must not take a busy model down to its `min`.
        upsert(db, scaling, {"model": spec.name}, replicas=earlier.wanted if earlier else 0, trend=None)
    else:
        db.execute(_NO_RANGE, {"which": spec.name})
    before = _other_names(earlier.spec, earlier.deleted) if earlier else _other_names(spec, deleted=True)
    if _other_names(spec, deleted) != before:
        groups.follow_model_names(db)
    wakeups.notify(db, Changed.MODEL_DELETED if deleted else Changed.MODEL, spec.name)
    routes.changed(db)


def that_have_served(db: Connection) -> set[str]:
    return set(db.scalars(select(model_versions.c.model).filter_by(served=True)))


def note_served(db: Connection, name: str, number: int) -> None:
    db.execute(update(model_versions).filter_by(model=name, version=number).values(served=True))
    db.execute(update(models).filter_by(name=name, version=number).values(failures=0))


def set_placement(db: Connection, name: str, placement: Placement) -> None:
    db.execute(_CHANGE, {"which": name, "placement": placement.model_dump(mode="json")})


def set_made_room(db: Connection, name: str, made_room: bool) -> None:
    db.execute(_CHANGE, {"which": name, "made_room": made_room})


def set_failures(db: Connection, name: str, failures: int) -> None:
    db.execute(_CHANGE, {"which": name, "failures": failures})


def forget_deleted(db: Connection, before: float) -> None:
    unused = (
        models.c.deleted & (models.c.updated_at < before) & models.c.name.not_in(select(replicas.c.model))
    )
    db.execute(delete(model_versions).where(model_versions.c.model.in_(select(models.c.name).where(unused))))
    db.execute(delete(models).where(unused))


def _needs_env(db: Connection, name: str, number: int) -> bool:
    model = get(db, name)
    if model and not model.deleted and number in (model.version, model.previous):
        return True
    return db.scalar(select(replicas.c.id).filter_by(model=name, version=number).limit(1)) is not None


def with_unused_env(db: Connection) -> list[tuple[str, int]]:
    """Its values may be secrets. A version keeps them while a replica has it, or a rollback could return to it."""
    rows = db.execute(select(model_versions.c.model, model_versions.c.version, model_versions.c.spec)).all()
    return [
        (name, number) for name, number, spec in rows if spec.get("env") and not _needs_env(db, name, number)
    ]


def forget_env(db: Connection, versions: Iterable[tuple[str, int]]) -> None:
    """Spares a version that has come into use again since `with_unused_env` listed it."""
    for name, number in versions:
        spec = db.scalar(select(model_versions.c.spec).filter_by(model=name, version=number))
        if spec and not _needs_env(db, name, number):
            this_version = update(model_versions).filter_by(model=name, version=number)
            db.execute(this_version.values(spec=spec | {"env": {}}))
