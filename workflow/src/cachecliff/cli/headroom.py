import sys
from pathlib import Path
from typing import Annotated

import typer

from cachecliff.api import headroom as api
from cachecliff.cli import _log_options as log
from cachecliff.cli._flags import Flags, Json
from cachecliff.cli._run_options import Force
from cachecliff.files import PAGE, claim_output, json_bytes
from cachecliff.report.headroom.text import in_words
from cachecliff.reuse.controls import Replay
from cachecliff.settings import Keys
from cachecliff.traces.options import ReadOptions


def headroom(
    logs: log.Logs,
    keys: Annotated[Keys, Flags(Replay, ReadOptions)],
    report: Annotated[
        Path | None, typer.Option(metavar="F.html", help="Write a page with the curve and the controls.")
    ] = None,
    json: Json = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the assumptions and each file's SHA-256.")
    ] = False,
    force: Force = False,
) -> None:
    """Find the most that KV offload could add to the hit rate of a request log.

    \b
    cachecliff headroom resources/examples/chat.jsonl --gpu-tokens 131072
    """
    page = claim_output(report, PAGE, [*logs, *keys.values()], force)
    with log.progress() as progress:
        answer = api.headroom(logs, progress=progress, **keys)
        if page:
            from cachecliff.report.headroom.page import headroom_page

            page.write(headroom_page(answer))
    print(json_bytes(answer.as_dict()).decode() if json else in_words(answer, verbose), end="")
    if report:
        print(f"Wrote {report}", file=sys.stderr)
