"""Run a measuring job exactly once through submitit, on this machine or on Slurm. See docs/cluster.md."""
