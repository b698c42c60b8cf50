from pathlib import Path
from typing import Annotated, Any

import typer

from cachecliff.api import sizing
from cachecliff.cli._answers import Json, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, claim_output
from cachecliff.report.sizing.text import sizing_in_words
from cachecliff.reuse.controls import Replay
from cachecliff.settings import Keys
from cachecliff.simulator.scenario import load_scenario
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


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
    *,
    servers: Annotated[Keys, Flags(*SERVERS, but=("step_time", "prefix_caching"))],
    gpu_cache: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="HBM for cached prefixes. [default: what running requests leave]"),
    ] = None,
    target_reuse: Annotated[str | None, typer.Option(metavar="SHARE", help="Such as 30%.")] = None,
    target_ttft: Annotated[str | None, typer.Option(metavar="TIME", help="The mean, such as 800ms.")] = None,
    target_p99: Annotated[
        str | None, typer.Option(metavar="TIME", help="For a log: the 99th percentile.")
    ] = None,
    load: Annotated[Keys, Flags(Load)],
    replay: Annotated[Keys, Flags(Replay, only=("interleave", "regroup"))],
    reading: Annotated[Keys, Flags(ReadOptions)],
    report: Annotated[Path | None, page_with("the figures and sliders")] = None,
    verbose: Annotated[bool, also_print("each tier, and the assumptions")] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Size the memory tiers for a workload or a log: TTFT, throughput and the smallest tier.

    \b
    cachecliff size resources/scenarios/chat.yaml
    cachecliff size --trace resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --tier ddr=256GB
    """
    path, logs = _scenario_and_logs(files or [], traces or [])
    if not path and not {"model", "gpu"} <= servers.keys():
        raise InputError("--trace needs --model and --gpu, or a scenario that names them.")
    target = _given(reuse=target_reuse, ttft=target_ttft, ttft_p99=target_p99) or None
    scenario = load_scenario(path, **servers, **_given(gpu_cache=gpu_cache, target=target))
    inputs = [path, *logs, *scenario.keys.values(), servers.get("gpu"), *reading.values()]
    page = claim_output(report, PAGE, inputs, force)
    with progress_bar() as bar:
        found = sizing.size(scenario, logs or None, progress=bar.reading, **load, **replay, **reading)
    if page:
        from cachecliff.report.sizing.page import sizing_page

        page.write(sizing_page(found))
    print_answer(found.as_dict() if json else sizing_in_words(found, verbose), page)
