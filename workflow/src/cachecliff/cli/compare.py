import shlex
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import comparison
from cachecliff.cli._answers import Json, Logs, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags, keys_in
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, claim_output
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
    logs: Logs,
    keys: Annotated[Keys, Flags(*SERVERS, Load, Goal, ReadOptions)],
    vs: Annotated[
        list[str] | None,
        typer.Option(
            metavar='"FLAGS"',
            help="Another deployment, as the flags that differ. Repeat as needed. [default: every change that "
            "needs no new GPU]",
        ),
    ] = None,
    report: Annotated[Path | None, page_with("each option")] = None,
    verbose: Annotated[bool, also_print("the best option's settings, and the assumptions")] = False,
    json: Json = False,
    force: Force = False,
) -> None:
    """Rank what to change on a fleet that you own, or set deployments side by side.

    \b
    cachecliff compare resources/examples/chat.jsonl --model llama-3.1-8b --gpu h100 --replicas 4 \\
      --routing round-robin --users 12 --target-p99 2s --target-tpot 50ms
    """
    others = [_changed(flags) for flags in vs or ()]
    named = [value for one in (keys, *others) for value in one.values()]
    page = claim_output(report, PAGE, [*logs, *named], force)
    with progress_bar() as bar:
        found = comparison.compare(
            logs,
            vs=others,
            progress=bar.reading,
            on_run=lambda one: bar.simulated(" ".join(as_flags(one, *SERVERS))),
            **keys,
        )
    if page:
        from cachecliff.report.comparison.page import comparison_page

        page.write(comparison_page(found))
    print_answer(found.as_dict() if json else comparison_in_words(found, verbose), page)
