import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import diagnosis
from cachecliff.cli._answers import Json, Logs, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError
from cachecliff.files import PAGE, claim_output
from cachecliff.report.diagnosis.text import gate_in_words, in_words
from cachecliff.reuse.controls import Replay
from cachecliff.reuse.diagnosis.gate import GateLimits
from cachecliff.settings import Keys
from cachecliff.traces.options import ReadOptions


def diagnose(
    logs: Logs,
    keys: Annotated[Keys, Flags(Replay, only=diagnosis.REPLAY_KEYS)],
    reading: Annotated[Keys, Flags(ReadOptions, but=("cache_generated",))],
    limits: Annotated[Keys, Flags(GateLimits)],
    by: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="Show the causes for each value of a field, such as app, model or file."
        ),
    ] = None,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Print the prompt text at each break, on the terminal only.")
    ] = False,
    report: Annotated[Path | None, page_with("the causes over time")] = None,
    json: Json = False,
    verbose: Annotated[bool, also_print("every group and period, assumptions and digests")] = False,
    force: Force = False,
) -> None:
    """Say why the prompts of a request log miss the cache, and what to change.

    \b
    cachecliff diagnose resources/examples/chat.jsonl
    cachecliff diagnose requests.jsonl --tokenizer Qwen/Qwen3-8B --by app --gpu-tokens 500k
    cachecliff diagnose requests.jsonl --tokenizer Qwen/Qwen3-8B --baseline main.json --min-hit-rate 80%
    """
    if show_text and json:
        raise InputError("--show-text prints prompt text, which never enters JSON. Leave out one of the two.")
    page = claim_output(report, PAGE, [*logs, *reading.values(), *limits.values()], force)
    with progress_bar() as bar:
        answer = diagnosis.diagnose(
            logs, by=by, show_text=show_text, progress=bar.reading, **keys, **reading, **limits
        )
        if page:
            from cachecliff.report.diagnosis.page import diagnosis_page

            page.write(diagnosis_page(answer))
    print_answer(answer.as_dict() if json else in_words(answer, verbose), page)
    if answer.gate and not answer.gate.passed:
        if json:
            print(gate_in_words(answer.gate), file=sys.stderr)
        raise typer.Exit(1)
