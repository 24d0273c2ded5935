"""Loads the function of every action. Whoever performs one imports `perform` from here."""

from llmgw.control.actions import access, cluster, maintenance, models, nodes, notify, slurm, slurm_auto  # noqa: F401
from llmgw.control.actions.invocation import perform

__all__ = ["perform"]
