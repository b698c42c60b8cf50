import shlex
from pathlib import Path
from typing import Annotated

import typer


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the study.")]) -> None:
    """Start your own study, with your logs, devices and scenarios.

    \b
    Example:
      cachecliff init my-study
    """
    from cachecliff.runner.starter import start_study

    for path in start_study(folder):
        print(f"wrote {path}")
    print(f"Edit {folder / 'config' / 'config.yaml'}, then: cachecliff run --dir {shlex.quote(str(folder))}")
