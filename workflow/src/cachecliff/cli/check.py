from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import checking
from cachecliff.cli._answers import Json, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.files import PAGE, claim_output
from cachecliff.report.check_page import check_page
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def check(
    results: Annotated[
        list[Path],
        typer.Argument(
            metavar="RESULT...",
            help="What aiperf, GuideLLM, `vllm bench serve` or SGLang's benchmark wrote, or aiperf's folder.",
        ),
    ],
    keys: Annotated[Keys, Flags(*SERVERS, Load, ReadOptions)],
    replayed: Annotated[
        list[Path] | None,
        typer.Option("--log", metavar="LOG", help="The trace that was replayed, to compare the hits too."),
    ] = None,
    metrics: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="BEFORE AFTER", help="The server's /metrics, saved before and after the run."),
    ] = None,
    report: Annotated[Path | None, page_with("predicted against measured")] = None,
    force: Force = False,
    json: Json = False,
    verbose: Annotated[bool, also_print("every run in full")] = False,
) -> None:
    """Set a benchmark of your server beside the prediction for the load that it sent.

    The flags describe the server, as for `simulate`. The result sets the load. Exits 1 if the two disagree.

    \b
    cachecliff check run1 --log replay.jsonl --model llama-3.1-70b --gpu h100 --tp 4
    """
    page = claim_output(report, PAGE, [*results, *(replayed or ()), *(metrics or ()), *keys.values()], force)
    with progress_bar() as bar:
        answer = checking.check(results, replayed or None, metrics=metrics, progress=bar.reading, **keys)
    if page:
        page.write(check_page(answer))
    print_answer(answer.as_dict() if json else answer.in_words(verbose), page)
    raise typer.Exit(int(answer.verdict == "disagrees"))
