import shlex
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._flags import Flags
from cachecliff.planning.fleet.question import SEARCHED, Market
from cachecliff.planning.goal import Goal
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.studies.starter import start_study
from cachecliff.traces.options import ReadOptions


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the study.")],
    asked: Annotated[Keys, Flags(Goal, Market)],
    keys: Annotated[Keys, Flags(*SERVERS, Load, but=SEARCHED)],
    reading: Annotated[Keys, Flags(ReadOptions)],
    logs: Annotated[
        list[Path] | None, typer.Argument(metavar="[LOG...]", help="Files or folders. [default: an example]")
    ] = None,
    publications: Annotated[
        bool, typer.Option("--publications", help="Also run our checks of three publications.")
    ] = False,
) -> None:
    """Start a study of your own, which gives your plan a report and a receipt.

    It takes the flags of `plan`. With a log and none of those, the study finds the log's headroom.

    \b
    cachecliff init my-study resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100=2.50/h --target-p99 2s
    """
    for path in start_study(folder, logs or [], {**keys, **asked}, reading, publications):
        print(f"Wrote {path}")
    first = "Next" if logs else f"Put your own log and prices in {folder / 'config' / 'config.yaml'}. Then"
    print(f"{first}: cachecliff run --dir {shlex.quote(str(folder))}")
