from pathlib import Path
from typing import Annotated, Any

import typer

from cachecliff.cli import _log_options as log
from cachecliff.cli import _server_options as server
from cachecliff.cli._counts import count_option
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError


def _scenario_and_logs(files: list[Path], traces: list[Path]) -> tuple[Path | None, list[Path]]:
    """`--trace a b` parses as an option and an argument, so beside a log only YAML is a scenario."""
    scenarios = [file for file in files if not traces or file.suffix.lower() in (".yaml", ".yml")]
    if len(scenarios) > 1:
        raise InputError("give one scenario at a time. Put --trace before request logs.")
    if not scenarios and not traces:
        raise InputError("give a SCENARIO.yaml, or --trace LOG with --model and --gpu.")
    if scenarios and scenarios[0].suffix.lower() in (".jsonl", ".csv", ".parquet", ".gz"):
        raise InputError(f"{scenarios[0]}: this looks like a request log. Put --trace before it.")
    return next(iter(scenarios), None), traces + [file for file in files if file not in scenarios]


def _given(**flags: Any) -> dict[str, Any]:
    return {key: value for key, value in flags.items() if value is not None}


def size(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[SCENARIO.yaml]", help="Flags replace its keys.")
    ] = None,
    traces: Annotated[
        list[Path] | None,
        typer.Option("--trace", metavar="LOG...", help="Count the reuse in these request logs."),
    ] = None,
    model: Annotated[str | None, server.MODEL] = None,
    gpu: Annotated[str | None, server.GPU] = None,
    tp: Annotated[int | None, server.TP] = None,
    dp: Annotated[int | None, server.DP] = None,
    engine: Annotated[str | None, server.ENGINE] = None,
    dtype: server.Dtype = None,
    kv_dtype: Annotated[str | None, server.KV_DTYPE] = None,
    tiers: Annotated[
        list[str] | None,
        typer.Option(
            "--tier",
            metavar="KIND=SIZE",
            help="A tier below HBM, fastest first: ddr=512GB, or "
            "nvme=8TB,bandwidth=7GB/s,price=80/TB. Repeat as needed.",
        ),
    ] = None,
    placement: Annotated[
        str | None,
        typer.Option(
            metavar="copy|add", help="Whether a tier also holds what those above it hold. [default: copy]"
        ),
    ] = None,
    gpu_cache: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="HBM for cached prefixes. [default: what running requests leave]"),
    ] = None,
    target_reuse: Annotated[str | None, typer.Option(metavar="SHARE", help="Such as 30%.")] = None,
    target_ttft: Annotated[str | None, typer.Option(metavar="TIME", help="The mean, such as 800ms.")] = None,
    target_p99: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a log: the 99th percentile.")
    ] = None,
    ttl: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a log: expire idle blocks, such as 5min.")
    ] = None,
    replicas: Annotated[int | None, count_option("For a log: each has its own tiers.")] = None,
    routing: Annotated[
        str | None, typer.Option(metavar="round-robin|prefix-affinity", help="[default: prefix-affinity]")
    ] = None,
    calibration: server.Calibration = None,
    requests: log.Requests = None,
    interleave: log.Interleave = None,
    regroup: log.Regroup = None,
    format: log.Format = None,
    block_tokens: log.BlockTokens = None,
    tokenizer: log.Tokenizer = None,
    columns: log.Columns = None,
    time_unit: log.TimeUnit = None,
    day_first: log.DayFirst = None,
    cache_generated: log.CacheGenerated = False,
    ids: log.Ids = None,
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with the figures and sliders.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also each tier, and the assumptions.")
    ] = False,
    json: server.Json = False,
    force: Force = False,
) -> None:
    """Size the memory tiers for a workload or a log: TTFT, throughput and the smallest tier.

    \b
    cachecliff size resources/scenarios/chat.yaml
    cachecliff size --trace resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --tier ddr=256GB
    """
    import sys

    from cachecliff.closed_form.scenario import load_scenario
    from cachecliff.files import PAGE, claim_output, json_bytes
    from cachecliff.hardware.specs import tier_fields
    from cachecliff.planning.sizing import demand_of
    from cachecliff.report.sizing.result import sizing_of
    from cachecliff.report.sizing.text import sizing_in_words

    path, logs = _scenario_and_logs(files or [], traces or [])
    if not path and not (model and gpu):
        raise InputError("--trace needs --model and --gpu, or a scenario that names them.")
    keys = _given(model=model, gpu=gpu, tp=tp, dp=dp, engine=engine, dtype=dtype, kv_dtype=kv_dtype)
    keys |= _given(calibration=calibration)
    keys |= _given(placement=placement, gpu_cache=gpu_cache, ttl=ttl, replicas=replicas, routing=routing)
    keys |= _given(
        tiers=[tier_fields(tier) for tier in tiers] if tiers else None,
        target=_given(reuse=target_reuse, ttft=target_ttft, ttft_p99=target_p99) or None,
    )
    scenario = load_scenario(path, **keys)
    scenario.server().kv_room_bytes(1, scenario.gpu_memory_share)  # Before a long log is read.
    page = claim_output(
        report, PAGE, [*logs, path, scenario.calibration, scenario.model, gpu, tokenizer], force
    )
    trace, typed = None, ["LOG"]
    if logs:
        from cachecliff.report.plan.commands import log_arguments
        from cachecliff.reuse import arrange
        from cachecliff.traces import read_trace

        reading = (format, block_tokens, tokenizer, columns, time_unit, day_first, cache_generated, ids)
        with log.reading_options(*reading) as options:
            trace = arrange(
                read_trace(logs, **options),
                order="time",
                interleave=interleave,
                requests=requests,
                regroup=regroup,
            )
            typed = log_arguments(logs, requests=requests, **options)
    demand = demand_of(scenario, trace)
    sizing = sizing_of(scenario, demand)
    if page:
        from cachecliff.report.sizing.page import sizing_page

        page.write(sizing_page(sizing, demand))
        print(f"Wrote {report}", file=sys.stderr)
    print(
        json_bytes(sizing.as_dict()).decode() if json else sizing_in_words(sizing, demand, typed, verbose),
        end="",
    )
