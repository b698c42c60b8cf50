from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Folder, Name


def amend(
    test: Annotated[str, typer.Argument(help="The test's id in the config.")],
    reason: Annotated[str, typer.Option(help="What changed and why. The ledger keeps it.")],
    folder: Folder = Path(),
    name: Name = "local",
) -> None:
    """Let a test that has been attempted take a new seal.

    The first verdict stays, and the next is marked exploratory.

    \b
    Example:
      cachecliff amend l40s-reported --reason "Corrected the H100 anchors"
    """
    from cachecliff.receipts import seal
    from cachecliff.receipts.layout import StudyRun

    seal.amend(StudyRun(folder, name), test, reason)
    print(f"Amended {test}. Run the study again: its next verdict will be marked exploratory.")
