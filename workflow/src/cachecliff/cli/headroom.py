import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _log_options as log
from cachecliff.cli._counts import count_option
from cachecliff.cli._run_options import Force


def headroom(
    logs: log.Logs,
    gpu_tokens: log.GpuTokens = None,
    gpu_blocks: log.GpuBlocks = None,
    tier_tokens: Annotated[
        int | None, count_option("Also give the hit rate with a tier that adds N tokens.")
    ] = None,
    optimal: Annotated[
        bool, typer.Option("--optimal", help="Also give Belady's optimum for the GPU cache.")
    ] = False,
    warmup: Annotated[int, count_option("Let the first N requests fill the cache, uncounted.")] = 0,
    requests: log.Requests = None,
    order: Annotated[str, typer.Option(metavar="time|file", help="The order of the replay.")] = "time",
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
        Path | None, typer.Option(metavar="F.html", help="Write a page with the curve and the controls.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the assumptions and each file's SHA-256.")
    ] = False,
    force: Force = False,
) -> None:
    """Find the most that KV offload could add to the hit rate of a request log.

    \b
    cachecliff headroom resources/examples/chat.jsonl --gpu-tokens 131072
    """
    with log.reading_options(
        format, block_tokens, tokenizer, columns, time_unit, day_first, cache_generated, ids
    ) as options:
        from cachecliff import reuse
        from cachecliff.files import PAGE, claim_output, json_bytes
        from cachecliff.report.headroom.text import explained, in_words
        from cachecliff.reuse.answer import check_sizes
        from cachecliff.traces import read_trace

        check_sizes(gpu_tokens, gpu_blocks, tier_tokens, warmup)
        page = claim_output(report, PAGE, [*logs, tokenizer], force)
        trace = reuse.arrange(
            read_trace(logs, **options).served(), order=order, interleave=interleave, requests=requests
        )
        answer = reuse.headroom(
            trace,
            gpu_tokens=gpu_tokens,
            gpu_blocks=gpu_blocks,
            tier_tokens=tier_tokens,
            warmup=warmup,
            optimal=optimal,
            regroup=regroup,
        )
        answer = explained(answer, trace)
        if page:
            from cachecliff.report.headroom.page import headroom_page

            page.write(headroom_page(reuse.arrange(trace, regroup=regroup), answer))
    print(json_bytes(answer.as_dict()).decode() if json else in_words(answer, verbose), end="")
    if report:
        print(f"Wrote {report}", file=sys.stderr)
