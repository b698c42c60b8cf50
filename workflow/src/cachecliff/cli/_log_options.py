"""The options of every command that reads a request log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._counts import count_option
from cachecliff.errors import CachecliffError

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="Files, folders, or - for standard input.")
]
Interleave = Annotated[int | None, count_option("Let N conversations take turns.")]
Regroup = Annotated[int | None, typer.Option(metavar="B", help="Regroup into larger blocks of B tokens.")]


@contextmanager
def progress() -> Iterator[Callable[[int, int, int], None] | None]:
    """For reading a log and working on it. A terminal shows a bar until the block ends."""
    try:
        with _progress_bar() as show:
            yield show
    except MemoryError:
        raise CachecliffError("out of memory. Use a part of the log, or larger blocks.") from None


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn

    columns = (SpinnerColumn(finished_text="…"), *Progress.get_default_columns())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda done_bytes, total_bytes, requests: bar.update(
            task, completed=done_bytes, total=total_bytes or None, description=f"{requests:,} requests"
        )
