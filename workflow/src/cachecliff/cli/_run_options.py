"""The options that pick a run, and the one that lets an output replace any file."""

from pathlib import Path
from typing import Annotated

import typer

Folder = Annotated[Path, typer.Option("--dir", help="The study's folder.")]
Name = Annotated[str, typer.Option(help="The run's name, as in results/NAME and receipts/NAME.")]
Force = Annotated[bool, typer.Option("--force", help="Let an output replace a file of another kind.")]
