"""Lending by demand: its settings, what its policy reads, and the carrying out of its decisions."""
