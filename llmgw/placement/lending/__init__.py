"""Lending by demand: which nodes go to Slurm's waiting jobs, and which come back for the models."""
