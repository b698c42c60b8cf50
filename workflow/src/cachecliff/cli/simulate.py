import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import simulation
from cachecliff.cli import _log_options as log
from cachecliff.cli._flags import Flags, Json
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, REQUEST_TIMES, claim_output, json_bytes
from cachecliff.report.simulation.text import in_words
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def _choice(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def simulate(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="LOG...", help="Files, folders, - for standard input, or a SCENARIO.yaml."),
    ],
    keys: Annotated[Keys, Flags(*SERVERS, Load, ReadOptions)],
    range: Annotated[bool, typer.Option(help="Also run slower and faster servers, for the range.")] = True,
    per_request: Annotated[Path | None, _choice("F.csv", "Write each request's times and hits.")] = None,
    report: Annotated[
        Path | None, _choice("F.html", "Write a page with latency, queue and cache over time.")
    ] = None,
    json: Json = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also print the assumptions.")] = False,
    force: Force = False,
) -> None:
    """Simulate servers under the load of a log, step by step: latency, hits and throughput.

    \b
    cachecliff simulate resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --tier ddr=256GB
    cachecliff simulate resources/scenarios/chat.yaml
    """
    with log.progress() as progress:
        named = [*files, *keys.values()]
        outputs = [path for path in (per_request, report) if path]
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise InputError(f"{report}: is given for both --report and --per-request. Name two files.")
        table = claim_output(per_request, REQUEST_TIMES, named, force)
        page = claim_output(report, PAGE, named, force)
        answer = simulation.simulate(files, range=range, progress=progress, **keys)
        if table:
            with table.writing() as partial, partial.open("w", newline="") as file:
                file.writelines(answer.csv_pieces())
        if page:
            from cachecliff.report.simulation.page import simulation_page

            page.write(simulation_page(answer))
    print(json_bytes(answer.as_dict()).decode() if json else in_words(answer, verbose), end="")
    for path in outputs:
        print(f"Wrote {path}", file=sys.stderr)
