"""The options of every command that reads a request log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from cachecliff.cli._counts import count_option
from cachecliff.errors import CachecliffError, InputError

Logs = Annotated[
    list[Path], typer.Argument(metavar="LOG...", help="Files, folders, or - for standard input.")
]
Requests = Annotated[int | None, count_option("Replay only the first N requests.")]
Interleave = Annotated[int | None, count_option("Let N conversations take turns.")]
Regroup = Annotated[int | None, typer.Option(metavar="B", help="Regroup into larger blocks of B tokens.")]
GpuTokens = Annotated[int | None, count_option("The GPU cache in tokens. [default: 65536]")]
GpuBlocks = Annotated[int | None, count_option("The GPU cache in blocks.")]
Format = Annotated[
    str | None,
    typer.Option(
        "--format",
        metavar="NAME",
        help="mooncake, bailian, weka, lmcache, tokens, openai, wildchat, sharegpt, prompts, lengths or "
        "turns. By default it is recognised from the fields.",
    ),
]
BlockTokens = Annotated[
    int | None,
    typer.Option(
        "--block-tokens",
        metavar="B",
        help="Tokens in a block. For block ids it is inferred, and checked if given. Otherwise it is 16.",
    ),
]
Tokenizer = Annotated[
    str | None,
    typer.Option("--tokenizer", metavar="NAME", help="For text: the model's hub name, or a local folder."),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="ROLE=NAME",
        help="Name a column, such as time=arrived or input=usage.prompt. ROLE= ignores one. Roles include "
        "time, input, output, hashes, tokens, messages, model and conversation. Repeat as needed.",
    ),
]
TimeUnit = Annotated[
    str | None,
    typer.Option("--time-unit", metavar="days|s|ms|us|ns", help="The unit of times that are numbers."),
]
DayFirst = Annotated[
    bool | None,
    typer.Option("--day-first/--month-first", help="How to read a date like 01/02/2024.", show_default=False),
]
CacheGenerated = Annotated[
    bool, typer.Option("--cache-generated", help="Keep replies in the cache too, where the log shows them.")
]
Ids = Annotated[
    str | None,
    typer.Option(
        "--ids",
        metavar="MEANING",
        help="Settles what a log leaves open. whole or turn: a row holds its whole prompt, or only the new "
        "turn. start: block ids cover only a prompt's start. shared or separate: whether an id means the same "
        "in every file.",
    ),
]


@contextmanager
def reading_options(
    format: str | None,
    block_tokens: int | None,
    tokenizer: str | None,
    columns: list[str] | None,
    time_unit: str | None,
    day_first: bool | None,
    cache_generated: bool,
    ids: str | None = None,
) -> Iterator[dict[str, Any]]:
    """The keyword arguments of `read_trace` or `convert`. A terminal shows progress until the block ends."""
    renamed = {}
    for column in columns or ():
        role, equals, name = column.partition("=")
        if not equals:
            raise InputError(f"--column takes ROLE=NAME, such as time=arrived, not {column!r}.")
        renamed[role.strip().lower()] = name.strip()
    with progress() as show:
        yield {
            "format": format and format.lower(),
            "block_tokens": block_tokens,
            "tokenizer": tokenizer,
            "columns": renamed,
            "time_unit": time_unit,
            "day_first": day_first,
            "cache_generated": cache_generated,
            "ids": ids and ids.lower(),
            "progress": show,
        }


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
