from pathlib import Path
from typing import Annotated

from cachecliff.api import planning
from cachecliff.cli._answers import Json, Logs, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.files import PAGE, claim_output
from cachecliff.planning.fleet.question import SEARCHED, Market
from cachecliff.planning.goal import Goal
from cachecliff.report.plan.text import plan_in_words, short_name
from cachecliff.settings import Keys
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def plan(
    logs: Logs,
    asked: Annotated[Keys, Flags(Goal, Market)],
    keys: Annotated[Keys, Flags(*SERVERS, Load, ReadOptions, but=SEARCHED)],
    report: Annotated[Path | None, page_with("the frontier")] = None,
    verbose: Annotated[bool, also_print("what was searched and ruled out, and the assumptions")] = False,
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
    with progress_bar() as bar:
        found = planning.plan(
            logs,
            progress=bar.reading,
            on_trial=lambda trial: bar.simulated(short_name(trial.fleet)),
            **{**required, **asked, **keys},
        )
    if page:
        from cachecliff.report.plan.page import plan_page

        page.write(plan_page(found))
    print_answer(found.as_dict() if json else plan_in_words(found, verbose), page)
