import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import planning
from cachecliff.cli import _log_options as log
from cachecliff.cli._flags import Flags, Json
from cachecliff.cli._progress import counting
from cachecliff.cli._run_options import Force
from cachecliff.files import PAGE, claim_output, json_bytes
from cachecliff.planning.fleet.question import SEARCHED, Market
from cachecliff.planning.goal import Goal
from cachecliff.report.plan.text import plan_in_words, short_name
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def plan(
    logs: log.Logs,
    asked: Annotated[Keys, Flags(Goal, Market)],
    keys: Annotated[Keys, Flags(*SERVERS, Load, ReadOptions, but=SEARCHED)],
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with the frontier.")
    ] = None,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", "-v", help="Also what was searched and ruled out, and the assumptions."),
    ] = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Find the cheapest fleet that holds a latency target on a request log.

    \b
    cachecliff plan resources/examples/chat.jsonl --model llama-3.1-8b --users 20 \\
      --gpu h100=2.50/h --gpu l40s=0.90/h --tier ddr=512GB,price=4/GB --target-p99 2s --target-tpot 50ms
    """
    gpu_files = (gpu.rpartition("=")[0] for gpu in asked.get("gpus", ()))
    page = claim_output(report, PAGE, [*logs, *keys.values(), *gpu_files], force)
    required = dict.fromkeys(("model", "gpus", "target_p99"))
    with counting() as (progress, tell):
        watching = {"progress": progress, "on_trial": lambda trial: tell(short_name(trial.fleet))}
        found = planning.plan(logs, **{**required, **asked, **keys, **watching})
    if page:
        from cachecliff.report.plan.page import plan_page

        page.write(plan_page(found))
        print(f"Wrote {report}", file=sys.stderr)
    print(json_bytes(found.as_dict()).decode() if json else plan_in_words(found, verbose), end="")
