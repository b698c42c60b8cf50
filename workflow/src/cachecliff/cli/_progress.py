"""One line on a terminal, for commands that read a log and then simulate many fleets."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count


@contextmanager
def counting() -> Iterator[tuple[Callable[[int, int, int], None], Callable[[str], None]]]:
    """The `progress` of `read_trace`, and a function to tell of each simulation."""
    watched, done = sys.stderr.isatty(), count(1)

    def show(line: str) -> None:
        print(f"\r{line}\033[K" * watched, end="", file=sys.stderr, flush=True)

    try:
        yield (
            lambda _, __, requests: show(f"{requests:,} requests read"),
            lambda name: show(f"{next(done):,} simulated: {name}"[:78]),
        )
    finally:
        show("")
