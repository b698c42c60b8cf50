import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import calibration
from cachecliff.cli._answers import Json, also_print
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.files import CALIBRATION, claim_output
from cachecliff.report.calibration import calibration_warnings, gains_in_words
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS
from cachecliff.traces.options import ReadOptions


def calibrate(
    points: Annotated[
        list[Path],
        typer.Argument(
            metavar="TIMES...",
            help="Results that `check` reads, the probe's step times, or a table with the columns model, gpu, "
            "input_tokens and ttft_ms. A table may add tp, dp, dtype, kv_dtype, engine and path (recompute or "
            "cpu_load), and for runs under load concurrency, output_tokens and tpot_ms.",
        ),
    ],
    keys: Annotated[Keys, Flags(*SERVERS, ReadOptions, but=("calibration", "step_time"))],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save it, for --calibration.")
    ] = None,
    replayed: Annotated[
        list[Path] | None,
        typer.Option("--log", metavar="LOG", help="The trace that the benchmarks replayed."),
    ] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="MORE", help="Also state the error on these times, unfitted.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from neutral constants instead of the shipped ones.")
    ] = False,
    verbose: Annotated[bool, also_print("every constant")] = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Fit the model behind every predicted time to your own measurements.

    The flags that describe the server replace what the files say of it.

    \b
    cachecliff calibrate run1 run2 run3 --model llama-3.1-70b --gpu h100 --tp 4 -o calibration.json
    cachecliff calibrate resources/ttft-measurements.csv -o calibration.json
    """
    saved = claim_output(output, CALIBRATION, [*points, *(replayed or ()), check, *keys.values()], force)
    done = calibration.calibrate(points, replayed or None, check=check, from_scratch=from_scratch, **keys)
    if json:
        print(done.calibration.to_json().decode(), end="")
        said = [
            gains_in_words(done.calibration, done.gains),
            *calibration_warnings(done.calibration, done.start),
        ]
        print(*said, sep="\n", file=sys.stderr)
    else:
        print(done.in_words(verbose), end="")
    if saved:
        saved.write(done.calibration.to_json())
        print(
            f"Wrote {output}. Pass it to any command that predicts times, as --calibration.", file=sys.stderr
        )
