"""A server's cache: what needs each file, pruning and repair."""
