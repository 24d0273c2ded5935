"""Slurm on this machine: its daemons, users, shared path and containers, and who has the node."""
