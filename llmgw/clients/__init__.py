"""Clients for the agent API, Temporal, runners and ssh."""
