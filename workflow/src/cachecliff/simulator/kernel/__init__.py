"""The compiled simulator: plain functions over arrays of records, which allocate nothing.

`loop` orders the events. It asks one of the `routers` where a request goes, and one of the `schedulers` what an
engine does next. That keeps its KV in one of the `caches`, and describes each step to `batch`, which times it.
"""
