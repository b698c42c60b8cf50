from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import conversion
from cachecliff.calibration.replay import Pacing, Portion
from cachecliff.cli._answers import Logs, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.files import CONVERTED_TRACE, claim_output
from cachecliff.settings import Keys
from cachecliff.traces.options import ReadOptions
from cachecliff.units import show_span


def convert(
    logs: Logs,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The trace to write.")],
    keys: Annotated[Keys, Flags(Portion, Pacing, ReadOptions)],
    to: Annotated[str, typer.Option(metavar="cctrace|mooncake", help="What to write.")] = "cctrace",
    key_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A secret of at least 16 bytes. Traces made with one key can be read together. By default "
            "the key is random, and is not kept.",
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Turn a log into a trace with no text, to share or to replay on a server.

    A cctrace is compact, and gives the same answers as the log. A mooncake trace is for aiperf, and may be a part of
    the log: see --window to --turns. Both still show times, lengths and which prompts share a prefix.

    \b
    cachecliff convert resources/examples/chat.jsonl -o chat.cctrace
    cachecliff convert resources/examples/chat.jsonl --to mooncake --window 10min -o replay.jsonl
    """
    key = None
    if key_file:
        claim_output(output, CONVERTED_TRACE, [key_file], force)
        key = key_file.read_bytes().rstrip(b"\r\n")
    with progress_bar() as bar:
        done = conversion.convert(logs, output, to=to, key=key, progress=bar.reading, force=force, **keys)
    replay = done if isinstance(done, conversion.Replayable) else None
    over = f" over {show_span(replay.span_s)}" if replay and replay.span_s else ""
    print(
        f"Wrote {output}: {done.requests:,} requests{over} in {done.size_bytes:,} bytes, SHA-256 {done.sha256}"
    )
    for assumption in done.assumptions:
        print(f"- {assumption}")
    if replay:
        print("\nSet MODEL, URL and GPU to the server's. Then replay the trace, and judge the prediction:")
        print(f"\n  {replay.command}\n  {replay.check_command}")
