"""Accounts, signing in, personal tokens and API keys."""
