"""`ctl slurm`: the cluster, handovers and schedules."""
