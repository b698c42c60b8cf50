"""The Slurm jobs that Snakemake's plugin submits for CPU rules. Unlike a measurement, each may be repeated."""

import time
from pathlib import Path

from cachecliff.runner.dispatch import slurm
from cachecliff.runner.dispatch.job import Sighting

# As `slurm-jobname-prefix` in profiles/slurm/config.yaml.
_PREFIX = "cachecliff-rule_"
_GONE_WITHIN_S = 60


def find(root: Path) -> list[Sighting]:
    """This user's rule jobs for the study in `root`, with those that ended in the last few minutes."""
    rows = slurm.ask("squeue", "--me", "--all", "--noheader", "--states=all", "--format=%j|%Z|%i|%T|%r")
    ours = f"|{root.resolve()}|"
    return [
        slurm.sighting(row.partition(ours)[2])
        for row in rows.splitlines()
        if row.startswith(_PREFIX) and ours in row
    ]


def cancel(root: Path, wait: bool) -> None:
    """A job left by a killed run would delete its outputs when it starts, under the next run's feet."""
    deadline_s = time.monotonic() + _GONE_WITHIN_S
    if left := [str(seen.job_id) for seen in find(root) if seen.alive]:
        slurm.ask("scancel", "--quiet", *left)
        while wait and time.monotonic() < deadline_s and any(seen.alive for seen in find(root)):
            time.sleep(1)
