"""Temporal's workers, and the sweep that delivers intents to workflows."""
