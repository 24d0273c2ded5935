"""What turns a model's raw output into tool calls and reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parsers:
    """In the engine's own names."""

    tool: str | None = None
    reasoning: str | None = None
    no_tools: str | None = None
    """Why the model cannot call tools, and what would change that. None if it can."""
