"""One OpenAI-compatible endpoint over a room of GPU machines."""

__version__ = "0.2.0"
