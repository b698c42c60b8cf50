from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli import _log_options as log
from cachecliff.cli._run_options import Force


def convert(
    logs: log.Logs,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The trace to write.")],
    key_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A secret of at least 16 bytes. Traces made with one key can be read together. By default "
            "the key is random, and is not kept.",
        ),
    ] = None,
    format: log.Format = None,
    block_tokens: log.BlockTokens = None,
    tokenizer: log.Tokenizer = None,
    columns: log.Columns = None,
    time_unit: log.TimeUnit = None,
    day_first: log.DayFirst = None,
    cache_generated: log.CacheGenerated = False,
    ids: log.Ids = None,
    force: Force = False,
) -> None:
    """Turn a log into a compact block trace with keyed hashes and no text.

    It gives the same answers as the log. It still shows times, lengths and which prompts share a prefix.

    \b
    cachecliff convert resources/examples/chat.jsonl -o chat.cctrace
    """
    from cachecliff import traces
    from cachecliff.files import CONVERTED_TRACE, claim_output

    key = None
    if key_file:
        claim_output(output, CONVERTED_TRACE, [key_file], force)
        key = key_file.read_bytes().rstrip(b"\r\n")
    with log.reading_options(
        format, block_tokens, tokenizer, columns, time_unit, day_first, cache_generated, ids
    ) as options:
        done = traces.convert(logs, output, key=key, force=force, **options)
    print(f"Wrote {output}: {done.requests:,} requests in {done.size_bytes:,} bytes, SHA-256 {done.sha256}")
    for assumption in done.assumptions:
        print(f"- {assumption}")
