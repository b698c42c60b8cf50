import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _load_options as load
from cachecliff.cli import _log_options as log
from cachecliff.cli import _server_options as server
from cachecliff.cli._counts import count_option
from cachecliff.errors import InputError


def _choice(metavar: str, help: str) -> object:
    return typer.Option(metavar=metavar, help=help, show_default=False)


def simulate(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="LOG...", help="Files, folders, - for standard input, or a SCENARIO.yaml."),
    ],
    model: Annotated[str | None, server.MODEL] = None,
    gpu: Annotated[str | None, server.GPU] = None,
    tp: Annotated[int | None, server.TP] = None,
    dp: Annotated[int | None, server.DP] = None,
    dtype: server.Dtype = None,
    kv_dtype: Annotated[str | None, server.KV_DTYPE] = None,
    engine: Annotated[str | None, server.ENGINE] = None,
    calibration: server.Calibration = None,
    step_time: Annotated[
        Path | None, _choice("FILE", "Your own step times, in place of the model's.")
    ] = None,
    replicas: Annotated[int | None, count_option("Copies of the server. [default: 1]")] = None,
    routing: Annotated[
        str | None,
        _choice("NAME", "round-robin, least-load, prefix-affinity, random or kv-aware. [default: kv-aware]"),
    ] = None,
    tiers: Annotated[
        list[str] | None,
        typer.Option(
            "--tier",
            metavar="KIND=SIZE",
            help="A tier below HBM, fastest first: ddr=512GB for each replica, or "
            "nvme=16TB,shared,bandwidth=50GB/s for all of them. Repeat as needed.",
        ),
    ] = None,
    placement: Annotated[
        str | None, _choice("copy|add", "Whether a tier also holds what those above it hold. [default: copy]")
    ] = None,
    ttl: Annotated[str | None, _choice("TIME", "Expire idle blocks, such as 5min.")] = None,
    rate_scale: load.RateScale = None,
    concurrency: load.Concurrency = None,
    sessions: load.Sessions = None,
    repeat: Annotated[int | None, load.REPEAT] = None,
    ties: Annotated[str | None, load.TIES] = None,
    output_tokens: load.OutputTokens = None,
    requests: Annotated[int | None, count_option("Simulate only the first N requests.")] = None,
    warmup: Annotated[
        int | None, count_option("Let the first N requests fill the caches, uncounted.")
    ] = None,
    gpu_blocks: Annotated[
        int | None,
        count_option("A replica's KV blocks, with the null block. [default: what the weights leave]"),
    ] = None,
    block_size: Annotated[
        int | None, count_option("Tokens in the engine's block. [default: its own, or the log's if larger]")
    ] = None,
    gpu_memory_share: Annotated[
        str | None, _choice("SHARE", "The HBM that the engine takes. [default: 90%]")
    ] = None,
    max_num_batched_tokens: Annotated[int | None, count_option("Tokens in a step. [default: 8192]")] = None,
    max_num_seqs: Annotated[int | None, count_option("Running requests. [default: 1024]")] = None,
    max_model_len: Annotated[
        int | None, count_option("Refuse a longer prompt and reply. [default: the model's context]")
    ] = None,
    scheduling: Annotated[
        str | None, _choice("async|sync", "Whether a step is scheduled while the last runs. [default: async]")
    ] = None,
    prefix_caching: Annotated[bool, typer.Option(help="Whether prompts can hit.")] = True,
    format: log.Format = None,
    block_tokens: log.BlockTokens = None,
    tokenizer: log.Tokenizer = None,
    columns: log.Columns = None,
    time_unit: log.TimeUnit = None,
    day_first: log.DayFirst = None,
    cache_generated: log.CacheGenerated = False,
    ids: log.Ids = None,
    per_request: Annotated[Path | None, _choice("F.csv", "Write each request's times and hits.")] = None,
    report: Annotated[
        Path | None, _choice("F.html", "Write a page with latency, queue and cache over time.")
    ] = None,
    json: server.Json = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also print the assumptions.")] = False,
) -> None:
    """Simulate servers under the load of a log, step by step: latency, hits and throughput.

    \b
    cachecliff simulate resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --tier ddr=256GB
    cachecliff simulate resources/scenarios/chat.yaml
    """
    flags = dict(locals())
    reading = (format, block_tokens, tokenizer, columns, time_unit, day_first, cache_generated, ids)
    with log.reading_options(*reading) as options:
        from cachecliff.api.simulation import deployment_of, simulation_of
        from cachecliff.files import json_bytes, replacing, write_whole
        from cachecliff.report.simulation.answer import per_request_csv
        from cachecliff.report.simulation.text import in_words
        from cachecliff.simulator.layout import layout_of
        from cachecliff.traces import read_trace
        from cachecliff.traces.streams import refuse_overwrite

        scenario, logs = None, [file for file in files if file.suffix.lower() not in (".yaml", ".yml")]
        if len(files) - len(logs) > 1:
            raise InputError("give one scenario at a time.")
        for path in set(files) - set(logs):
            from cachecliff.closed_form.scenario import load_scenario

            scenario = load_scenario(path)
        deployment = deployment_of(scenario, flags)
        layout_of(deployment, None)  # Refuses a model that does not fit before a long log is read.
        named = (
            model,
            gpu,
            calibration,
            step_time,
            scenario and scenario.model,
            scenario and scenario.calibration,
        )
        outputs = [path for path in (per_request, report) if path]
        if len({path.resolve() for path in outputs}) < len(outputs):
            raise InputError(f"{report}: is given for both --report and --per-request. Name two files.")
        for path in outputs:
            refuse_overwrite(
                path, [*files, *(Path(str(name)) for name in named if name and Path(str(name)).exists())]
            )
        trace = read_trace(logs, **options, lengths_only=True) if logs else None
        answer = simulation_of(deployment, scenario, trace, flags)
        if per_request:
            with replacing(per_request) as partial, partial.open("w", newline="") as file:
                file.writelines(per_request_csv(answer))
        if report:
            from cachecliff.report.simulation.page import simulation_page

            write_whole(report, simulation_page(answer))
    print(json_bytes(answer.as_dict()).decode() if json else in_words(answer, verbose), end="")
    for path in outputs:
        print(f"Wrote {path}", file=sys.stderr)
