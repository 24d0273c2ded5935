"""Serves the Responses and Messages APIs with the chat completions of a backend."""
