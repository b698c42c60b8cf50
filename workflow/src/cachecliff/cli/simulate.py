from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import simulation
from cachecliff.cli._answers import Json, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, REQUEST_TIMES, claim_output
from cachecliff.report.simulation.text import in_words
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def simulate(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="LOG...", help="Files, folders, - for standard input, or a SCENARIO.yaml."),
    ],
    keys: Annotated[Keys, Flags(*SERVERS, Load, ReadOptions)],
    range: Annotated[bool, typer.Option(help="Also run slower and faster servers, for the range.")] = True,
    per_request: Annotated[
        Path | None, typer.Option(metavar="F.csv", help="Write each request's times and hits.")
    ] = None,
    report: Annotated[Path | None, page_with("latency, queue and cache over time")] = None,
    json: Json = False,
    verbose: Annotated[bool, also_print("the assumptions")] = False,
    force: Force = False,
) -> None:
    """Simulate servers under the load of a log, step by step: latency, hits and throughput.

    \b
    cachecliff simulate resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --tier ddr=256GB
    cachecliff simulate resources/scenarios/chat.yaml
    """
    if report and per_request and report.resolve() == per_request.resolve():
        raise InputError(f"{report}: is given for both --report and --per-request. Name two files.")
    inputs = [*files, *keys.values()]
    table = claim_output(per_request, REQUEST_TIMES, inputs, force)
    page = claim_output(report, PAGE, inputs, force)
    with progress_bar() as bar:
        answer = simulation.simulate(files, range=range, progress=bar.reading, **keys)
        if table:
            with table.writing() as partial, partial.open("w", newline="") as file:
                file.writelines(answer.csv_pieces())
        if page:
            from cachecliff.report.simulation.page import simulation_page

            page.write(simulation_page(answer))
    print_answer(answer.as_dict() if json else in_words(answer, verbose), table, page)
