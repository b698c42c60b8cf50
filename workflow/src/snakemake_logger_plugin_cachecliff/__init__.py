"""Snakemake finds a logger plug-in by its package's name. `cachecliff run` asks for this one."""

from cachecliff.runner.progress import LogHandler

__all__ = ["LogHandler"]
