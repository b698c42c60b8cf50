import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _log_options as log
from cachecliff.cli._run_options import Force
from cachecliff.errors import InputError


def diagnose(
    logs: log.Logs,
    by: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="Show the causes for each value of a field, such as app, model or file."
        ),
    ] = None,
    gpu_tokens: log.GpuTokens = None,
    gpu_blocks: log.GpuBlocks = None,
    tokenizer: log.Tokenizer = None,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Print the prompt text at each break, on the terminal only.")
    ] = False,
    requests: log.Requests = None,
    interleave: log.Interleave = None,
    format: log.Format = None,
    block_tokens: log.BlockTokens = None,
    columns: log.Columns = None,
    time_unit: log.TimeUnit = None,
    day_first: log.DayFirst = None,
    ids: log.Ids = None,
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with the causes over time.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", "-v", help="Also print every group and period, assumptions and digests."),
    ] = False,
    force: Force = False,
) -> None:
    """Say why the prompts of a request log miss the cache, and what to change.

    \b
    cachecliff diagnose resources/examples/chat.jsonl
    cachecliff diagnose requests.jsonl --tokenizer Qwen/Qwen3-8B --by app --gpu-tokens 500k
    """
    if show_text and json:
        raise InputError("--show-text prints prompt text, which never enters JSON. Leave out one of the two.")
    with log.reading_options(
        format, block_tokens, tokenizer, columns, time_unit, day_first, False, ids
    ) as options:
        from cachecliff.api import diagnosis
        from cachecliff.files import PAGE, claim_output, json_bytes
        from cachecliff.report.diagnosis.text import in_words

        page = claim_output(report, PAGE, [*logs, tokenizer], force)
        counts = {
            "gpu_tokens": gpu_tokens,
            "gpu_blocks": gpu_blocks,
            "interleave": interleave,
            "requests": requests,
        }
        answer = diagnosis.diagnose(logs, by=by, show_text=show_text, **(counts | options))
        if page:
            from cachecliff.report.diagnosis.page import diagnosis_page

            page.write(diagnosis_page(answer))
    print(json_bytes(answer.as_dict()).decode() if json else in_words(answer, verbose), end="")
    if report:
        print(f"Wrote {report}", file=sys.stderr)
