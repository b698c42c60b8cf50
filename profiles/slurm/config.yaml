# CPU rules as Slurm jobs. Partition, account and QOS come from `cluster` in the config: see docs/cluster.md.
executor: slurm
jobs: 200
# Caps the steps on the login node, most of which only wait for a measurement's job.
cores: 200
latency-wait: 60
rerun-incomplete: true

default-resources:
  # A log is streamed, so past a few gigabytes its size says little about the memory.
  mem_mb: min(max(4000, 6 * input.size_mb), 32000)
  runtime: min(20 + int(input.size_mb / 100), 720)

# sacct needs accounting; squeue works everywhere.
slurm-status-command: squeue
slurm-init-seconds-before-status-checks: 3
seconds-between-status-checks: 3
# `cachecliff run` finds a killed run's jobs by this name.
slurm-jobname-prefix: cachecliff-rule
slurm-logdir: logs/slurm
