from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _server_options as server
from cachecliff.errors import InputError


def calibrate(
    points: Annotated[
        Path,
        typer.Argument(
            metavar="POINTS.csv",
            help="Single requests on an idle server. Columns: model, gpu, input_tokens, ttft_ms, "
            "and if needed tp, dtype, kv_dtype, engine and path (recompute or cpu_load).",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save it, for --calibration.")
    ] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="MORE.csv", help="Also state the error on these points, unfitted.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from neutral constants instead of the shipped ones.")
    ] = False,
    json: server.Json = False,
) -> None:
    """Fit the constants behind `ttft` and `size` to your own measured times.

    \b
    cachecliff calibrate resources/ttft-measurements.csv -o calibration.json
    """
    import sys

    from cachecliff.files import write_whole
    from cachecliff.hardware.calibration import Constants, shipped_calibration
    from cachecliff.report.sizing.text import calibration_in_words
    from cachecliff.serving.fit import checked_on, fit_calibration, read_points

    if output and output.exists() and any(output.samefile(file) for file in (points, check) if file):
        raise InputError(f"{output}: is also an input. Write to another file.")
    start = Constants() if from_scratch else shipped_calibration().constants
    fitted, _ = fit_calibration(read_points(points), start)
    if check:
        fitted, _ = checked_on(fitted, read_points(check))
    if output:
        write_whole(output, fitted.to_json())
        print(f"Wrote {output}. Pass it to ttft or size with --calibration.", file=sys.stderr)
    print(fitted.to_json().decode() if json else calibration_in_words(fitted, start), end="")
