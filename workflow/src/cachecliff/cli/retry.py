from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Folder, Name


def retry(
    test: Annotated[str, typer.Argument(help="The id of a test, or of a training campaign.")],
    folder: Folder = Path(),
    name: Name = "local",
) -> None:
    """Allow a new attempt after a failed or inconclusive measurement.

    The earlier attempts stay in the ledger. A conclusive measurement is never taken again.

    \b
    Example:
      cachecliff retry l40s
    """
    from cachecliff.receipts.layout import StudyRun
    from cachecliff.runner.dispatch.once import allow_retry

    attempt = allow_retry(StudyRun(folder, name), test)
    print(f"The next run makes attempt {attempt} to measure {test}.")
