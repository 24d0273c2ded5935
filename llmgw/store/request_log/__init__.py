"""Queries of the request log. Their connections come from `Store.request_log`, which has a writer of its own."""
