"""Cordons, drains and holds."""
