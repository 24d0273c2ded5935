"""A node's own work: its reports, its ledger, its runners and disk, and its half of Slurm."""
