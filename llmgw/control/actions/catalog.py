"""Loads the function of every action. Whoever performs one imports `perform` from here."""

from llmgw.control.actions import (  # noqa: F401
    access,
    cluster,
    desired,
    groups,
    health,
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
from llmgw.control.actions.invocation import perform

__all__ = ["perform"]
