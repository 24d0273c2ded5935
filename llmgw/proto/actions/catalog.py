"""Every action."""

from typing import Any

from llmgw.proto.actions import (
    access,
    cluster,
    desired,
    groups,
    health,
    keys,
    maintenance,
    models,
    nodes,
    notify,
    power,
    replacing,
    rolls,
    slurm,
    slurm_auto,
    sso,
)
from llmgw.proto.actions.action import Action

ACTIONS: list[Action[Any, Any]] = [
    declared
    for module in (
        maintenance,
        power,
        health,
        nodes,
        rolls,
        models,
        desired,
        replacing,
        slurm,
        slurm_auto,
        keys,
        access,
        groups,
        sso,
        cluster,
        notify,
    )
    for declared in vars(module).values()
    if isinstance(declared, Action)
]
