"""The cluster's own load, for a replay."""

from sqlalchemy import Connection

from llmgw.proto.traffic import LoadHistory
from llmgw.store import load_history, models


def between(db: Connection, since: float, until: float) -> LoadHistory:
    """From the first known minute to the last, for each model that exists or had requests."""
    known = load_history.between(db, max(since, until - load_history.KEPT), until)
    times = list(range(min(known), max(known) + 1, load_history.STEP)) if known else []
    return LoadHistory(
        times=times,
        models={
            model: [known[at].get(model, 0) if at in known else None for at in times]
            for model in sorted(models.names(db).union(*known.values()))
        },
    )
