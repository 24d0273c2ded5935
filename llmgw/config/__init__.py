"""The files that operators write, and how they are read."""
