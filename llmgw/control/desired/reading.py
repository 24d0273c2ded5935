"""`ctl get`."""

from typing import Any

from sqlalchemy import Connection

from llmgw.config.server import ServerConfig
from llmgw.control.desired import access, slurm
from llmgw.control.desired.draft import fields_of
from llmgw.control.models import secrets
from llmgw.proto.accounts import Caller
from llmgw.proto.desired import ClusterFile
from llmgw.store import labels, models, power_budgets
from llmgw.util.readable import naturally


def _first(key: str, entry: dict[str, Any]) -> dict[str, Any]:
    return {key: entry[key]} | entry


def desired_state(db: Connection, config: ServerConfig, caller: Caller) -> dict[str, Any]:
    """Each section that the caller may see, even if it is empty. The same state always gives the same order."""
    shown = secrets.withheld if caller.may("operator") else secrets.for_viewers
    by_node = labels.by_node(db)
    sections: dict[str, Any] = {
        "models": [shown(spec) for _, spec in sorted(models.specs(db).items())],
        "labels": {id: dict(sorted(by_node[id].items())) for id in sorted(sorted(by_node), key=naturally)},
        "power_budgets": power_budgets.in_force(db, config.facility.budgets),
        "slurm": slurm.stored_settings(db),
        "schedules": list(slurm.stored_schedules(db).values()),
    }
    if caller.may("admin"):
        sections |= access.stored(db, config)
    printed = fields_of(ClusterFile.model_construct(**sections))
    if "allowances" in printed:
        printed["allowances"] = [_first("account", each) for each in printed["allowances"]]
    return printed
