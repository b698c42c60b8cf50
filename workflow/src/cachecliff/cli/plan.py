import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _load_options as load
from cachecliff.cli import _log_options as log
from cachecliff.cli import _server_options as server
from cachecliff.cli._counts import count_option
from cachecliff.cli._run_options import Force


def _show_progress(simulated: int, least_cost: float) -> None:
    best = f", and the cheapest so far costs {least_cost:,.2f} an hour" if math.isfinite(least_cost) else ""
    print(f"\r{simulated:,} fleets simulated{best}\033[K", end="", file=sys.stderr, flush=True)


def plan(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG...", help="Request logs, as files or folders.")],
    model: Annotated[str, server.MODEL],
    gpus: Annotated[
        list[str],
        typer.Option(
            "--gpu",
            metavar="NAME=PRICE",
            help="A GPU on offer, with the price of one: h100=2.50/h to rent, or h100=28000 to buy. Repeat as needed.",
        ),
    ],
    target_p99: Annotated[
        str, typer.Option(metavar="TIME", help="The 99th percentile of the TTFT, such as 5s.")
    ],
    target_tpot: Annotated[
        str | None, typer.Option(metavar="TIME", help="The mean time for each output token, such as 50ms.")
    ] = None,
    tiers: Annotated[
        list[str] | None,
        typer.Option(
            "--tier",
            metavar="KIND=MOST,price=P",
            help="A tier on offer, fastest first: ddr=1TB,price=4/GB, or nvme=8TB,price=0.08/GB/month,shared. "
            "Repeat as needed.",
        ),
    ] = None,
    margin: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Added to each prediction. [default: the model's error]"),
    ] = None,
    amortise: Annotated[
        str | None, typer.Option(metavar="TIME", help="Spread purchases over this time. [default: 3 years]")
    ] = None,
    tp: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Try only these. Repeat as needed.")
    ] = None,
    dp: Annotated[
        list[int] | None, typer.Option(metavar="N", help="Try only these. Repeat as needed.")
    ] = None,
    routing: Annotated[
        list[str] | None, typer.Option(metavar="ROUTER", help="Try only these routers of `simulate`.")
    ] = None,
    max_gpus: Annotated[int | None, count_option("The largest fleet to try. [default: 256]")] = None,
    dtype: server.Dtype = None,
    kv_dtype: Annotated[str | None, server.KV_DTYPE] = None,
    engine: Annotated[str | None, server.ENGINE] = None,
    calibration: server.Calibration = None,
    rate_scale: load.RateScale = None,
    concurrency: load.Concurrency = None,
    sessions: load.Sessions = None,
    repeat: load.Repeat = 1,
    ties: load.Ties = "spread",
    output_tokens: load.OutputTokens = None,
    requests: Annotated[int | None, count_option("Use only the first N requests.")] = None,
    format: log.Format = None,
    block_tokens: log.BlockTokens = None,
    tokenizer: log.Tokenizer = None,
    columns: log.Columns = None,
    time_unit: log.TimeUnit = None,
    day_first: log.DayFirst = None,
    cache_generated: log.CacheGenerated = False,
    ids: log.Ids = None,
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with cost against latency.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also what was ruled out, and why.")
    ] = False,
    json: server.Json = False,
    force: Force = False,
) -> None:
    """Find the cheapest fleet that holds a latency target on a request log.

    \b
    Example:
      cachecliff plan resources/examples/chat.jsonl --model llama-3.1-8b --rate-scale 20 \\
        --gpu h100=2.50/h --gpu l40s=0.90/h --tier ddr=512GB,price=4/GB --target-p99 2s --target-tpot 50ms
    """
    from cachecliff.files import PAGE, claim_output, json_bytes
    from cachecliff.planning.fleet.plan import decide, space_of
    from cachecliff.planning.fleet.question import Question
    from cachecliff.report.plan.commands import log_arguments
    from cachecliff.report.plan.result import plan_in_words, plan_of
    from cachecliff.reuse import arrange
    from cachecliff.traces import read_trace

    given = locals()
    question = Question.parse({key: given[key] for key in Question.model_fields}, "")
    named = (calibration, model, tokenizer, *(gpu.rpartition("=")[0] for gpu in gpus))
    page = claim_output(report, PAGE, [*logs, *named], force)
    reading = (format, block_tokens, tokenizer, columns, time_unit, day_first, cache_generated, ids)
    with log.reading_options(*reading) as options:
        trace = arrange(read_trace(logs, lengths_only=True, **options), requests=requests)
    space, watched = space_of(question, trace), sys.stderr.isatty()
    decision = decide(space, progress=_show_progress if watched else None)
    print("\r\033[K" * watched, end="", file=sys.stderr, flush=True)
    found = plan_of(decision, space, log_arguments(logs, requests=requests, **options))
    if page:
        from cachecliff.report.plan.page import plan_page

        page.write(plan_page(found, space.model.name))
        print(f"Wrote {report}", file=sys.stderr)
    print(json_bytes(found.as_dict()).decode() if json else plan_in_words(found, verbose), end="")
