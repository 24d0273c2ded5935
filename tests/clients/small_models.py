"""The published models that the clients' tests ask: SmolLM2, which cannot call tools, and MiniLM."""

CHAT, CONTEXT = "org/chat:v1", 1024
EMBED = "embed"
TOO_LONG = "a b " * 600
