from pathlib import Path
from typing import Annotated

import typer


def fetch(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="example, mooncake, weka, wildchat or published.")
    ],
    folder: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Where to save.  [default: traces for a log, here for the run]"),
    ] = None,
) -> None:
    """Save a request log to try the commands on, or the published run.

    The example and the run come with cachecliff. A public log is checked against its pinned SHA-256, and
    CACHECLIFF_MIRROR is searched before it is downloaded. No other file is ever replaced.

    \b
    Example:
      cachecliff fetch example mooncake
    """
    from cachecliff.receipts.layout import PUBLISHED
    from cachecliff.runner.sources import save_log, save_published

    for name in map(str.lower, names):
        if name == PUBLISHED:
            run = save_published(folder or Path())
            print(f"The published run is in {run.results} and {run.receipts}")
        else:
            print(f"Saved {save_log(name, folder or Path('traces'))}")
