"""What the commands that answer a question share: their options, their progress bar, and how they print."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from cachecliff.files import Output, json_bytes
from cachecliff.traces.read import Progress

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="Files, folders, or - for standard input.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]


def page_with(contents: str) -> Any:
    return typer.Option("--report", metavar="F.html", help=f"Write a page with {contents}.")


def also_print(more: str) -> Any:
    return typer.Option("--verbose", "-v", help=f"Also print {more}.")


class Bar(NamedTuple):
    """`reading` is the `progress` of `read_trace`, and `simulated` is told the name of each simulation."""

    reading: Progress | None = None
    simulated: Callable[[str], None] = lambda _: None


@contextmanager
def progress_bar() -> Iterator[Bar]:
    """A terminal shows it until the block ends."""
    if not sys.stderr.isatty():
        yield Bar()
        return
    from rich import console, markup, progress

    columns = (progress.SpinnerColumn(finished_text="…"), *progress.Progress.get_default_columns())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as shown:
        task, simulations = shown.add_task("Reading", total=None), count(1)

        def reading(done_bytes: int, total_bytes: int, requests: int) -> None:
            shown.update(task, completed=done_bytes, total=total_bytes or None)
            shown.update(task, description=f"{requests:,} requests")

        def simulated(name: str) -> None:
            shown.columns = columns[:2]  # Nothing says how many simulations are left.
            shown.update(task, description=f"{next(simulations):,} simulated: {markup.escape(name)}")

        yield Bar(reading, simulated)


def print_answer(answer: str | dict[str, Any], *written: Output | None) -> None:
    """A dict is printed as JSON. The files that were written are named on standard error."""
    print(answer if isinstance(answer, str) else json_bytes(answer).decode(), end="")
    for output in filter(None, written):
        print(f"Wrote {output.path}", file=sys.stderr)
