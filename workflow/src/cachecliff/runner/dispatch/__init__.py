"""Run a measuring job exactly once through submitit, on this machine or on Slurm. See docs/cluster.md."""

from cachecliff.runner.dispatch.once import measure_once

__all__ = ["measure_once"]
