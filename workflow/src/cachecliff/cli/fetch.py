from pathlib import Path
from typing import Annotated

import typer


def fetch(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help="mooncake, weka or wildchat.")],
    folder: Annotated[
        Path, typer.Option("--output", "-o", help="Each log goes in a folder inside it.")
    ] = Path("traces"),
) -> None:
    """Save a public request log that the study uses, to try the commands on.

    Each file is checked against its pinned SHA-256. CACHECLIFF_MIRROR is searched before anything is downloaded.

    \b
    Example:
      cachecliff fetch mooncake weka
    """
    from cachecliff.runner.sources import save_source

    for name in names:
        print(f"Saved {save_source(name.lower(), folder)}")
