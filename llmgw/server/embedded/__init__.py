"""The Temporal that a server runs for itself."""
