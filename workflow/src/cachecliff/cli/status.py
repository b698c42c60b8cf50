from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Folder, Name


def status(
    folder: Folder = Path(),
    name: Name = "local",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")] = False,
) -> None:
    """Show what is sealed, queued, running, done or failed, and each log.

    \b
    Example:
      cachecliff status --dir my-study
    """
    from cachecliff.files import json_bytes
    from cachecliff.receipts.layout import StudyRun
    from cachecliff.records import encode
    from cachecliff.runner.dispatch.status import RunStatus, read_status

    run = StudyRun(folder, name)
    rows = read_status(run)
    if as_json:
        print(json_bytes(encode(RunStatus(name, tuple(rows), str(run.logs)))).decode(), end="")
        return
    width = max([len("TEST OR CAMPAIGN"), *(len(row.subject) for row in rows)])
    print(f"{'TEST OR CAMPAIGN':{width}}  STATE     SEAL          ATTEMPT  JOB")
    for row in rows:
        job = f"{row.executor} {row.job}" if row.job else "-"
        print(
            f"{row.subject:{width}}  {row.state:8}  {(row.seal or '-')[:12]:12}  {row.attempt or '-':<7}  {job}"
        )
        for label, text in (("", row.detail), ("log: ", row.log), ("to cancel: ", row.cancel)):
            if text:
                print(f"    {label}{text}")
    if run.logs.is_dir():
        print(f"The steps' logs are in {run.logs}.")
