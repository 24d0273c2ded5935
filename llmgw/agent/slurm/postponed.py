"""Failures to take up new files that leave Slurm working on its earlier ones."""

from llmgw.util.errors import LlmgwError, Refused, Unavailable


class Postponed(LlmgwError):
    """The node can be lent all the same, which may be what the change waits for."""


class JobsInTheWay(Postponed, Refused):
    """The controller would lose jobs with the new files."""


class ControllerBehind(Postponed, Unavailable):
    """The controller answers, and has not taken the new files."""
