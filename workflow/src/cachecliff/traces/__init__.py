"""Readers for request logs, all giving one array-backed Trace."""

from cachecliff.traces.read import read_trace
from cachecliff.traces.trace import SourceFile, Trace

__all__ = ["SourceFile", "Trace", "read_trace"]
