from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _server_options as server
from cachecliff.cli._run_options import Force


def calibrate(
    points: Annotated[
        list[Path],
        typer.Argument(
            metavar="TIMES...",
            help="Results of `vllm bench serve`, the probe's step times, or a CSV with the columns model, gpu, "
            "input_tokens and ttft_ms. A CSV may add tp, dp, dtype, kv_dtype, engine and path (recompute or "
            "cpu_load), and for runs under load concurrency, output_tokens and tpot_ms.",
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save it, for --calibration.")
    ] = None,
    model: Annotated[str | None, server.MODEL] = None,
    gpu: Annotated[str | None, server.GPU] = None,
    tp: Annotated[int | None, server.TP] = None,
    dp: Annotated[int | None, server.DP] = None,
    dtype: server.Dtype = None,
    kv_dtype: Annotated[str | None, server.KV_DTYPE] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="MORE", help="Also state the error on these times, unfitted.")
    ] = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="Start from neutral constants instead of the shipped ones.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every constant.")] = False,
    json: server.Json = False,
    force: Force = False,
) -> None:
    """Fit the constants behind `ttft`, `size`, `simulate` and `plan` to your own measured times.

    The flags that describe the server replace what the files say of it.

    \b
    cachecliff calibrate resources/ttft-measurements.csv -o calibration.json
    cachecliff calibrate bench-*.json --gpu h100 --tp 2 -o calibration.json
    """
    import sys

    from cachecliff.calibration.files import read_measurements
    from cachecliff.calibration.own import checked_on, fit_calibration, starting_constants
    from cachecliff.files import CALIBRATION, claim_output
    from cachecliff.hardware.calibration import KERNELS_ALONE
    from cachecliff.report.sizing.timing import calibration_in_words, calibration_warnings

    saved = claim_output(output, CALIBRATION, [*points, check, model, gpu], force)
    given = {"model": model, "gpu": gpu, "tp": tp, "dp": dp, "dtype": dtype, "kv_dtype": kv_dtype}
    measured, further = read_measurements(points, **given), check and read_measurements([check], **given)
    start = KERNELS_ALONE if from_scratch else starting_constants(measured)
    fitted, _ = fit_calibration(measured, start)
    if further:
        fitted, _ = checked_on(fitted, further)
    if json:
        print(fitted.to_json().decode(), end="")
        sys.stderr.writelines(f"{warning}\n" for warning in calibration_warnings(fitted, start))
    else:
        print(calibration_in_words(fitted, start, verbose), end="")
    if saved:
        saved.write(fitted.to_json())
        print(f"Wrote {output}. Pass it to ttft, size, simulate or plan with --calibration.", file=sys.stderr)
