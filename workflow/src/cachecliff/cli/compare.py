import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import comparison
from cachecliff.cli import _log_options as log
from cachecliff.cli._flags import Flags, Json, keys_in
from cachecliff.cli._progress import counting
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, claim_output, json_bytes
from cachecliff.planning.goal import Goal
from cachecliff.report.comparison.text import comparison_in_words
from cachecliff.settings import Keys, as_flags
from cachecliff.simulator.spec import SERVERS, Load
from cachecliff.traces.options import ReadOptions


def _changed(flags: str) -> Keys:
    try:
        return keys_in(shlex.split(flags), Flags(*SERVERS, Load))
    except Exception as error:  # An unclosed quote, or any of the parser's own errors.
        cause = getattr(error, "message", error)
        raise InputError(
            f'--vs "{flags}": {cause}. It takes the flags of `simulate`, in one pair of quotes.'
        ) from None


def compare(
    logs: log.Logs,
    keys: Annotated[Keys, Flags(*SERVERS, Load, Goal, ReadOptions)],
    vs: Annotated[
        list[str] | None,
        typer.Option(
            metavar='"FLAGS"',
            help="Another deployment, as the flags that differ. Repeat as needed. [default: every change that "
            "needs no new GPU]",
        ),
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with each option.")
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also the best option's settings, and the assumptions.")
    ] = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Rank what to change on a fleet that you own, or set deployments side by side.

    \b
    cachecliff compare resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --replicas 4 \\
      --routing round-robin --users 12 --target-p99 2s --target-tpot 50ms
    """
    others = [_changed(flags) for flags in vs or ()]
    page = claim_output(
        report, PAGE, [*logs, *(value for one in (keys, *others) for value in one.values())], force
    )
    with counting() as (progress, tell):
        found = comparison.compare(
            logs,
            vs=others,
            progress=progress,
            on_run=lambda one: tell(" ".join(as_flags(one, *SERVERS))),
            **keys,
        )
    if page:
        from cachecliff.report.comparison.page import comparison_page

        page.write(comparison_page(found))
        print(f"Wrote {report}", file=sys.stderr)
    print(json_bytes(found.as_dict()).decode() if json else comparison_in_words(found, verbose), end="")
