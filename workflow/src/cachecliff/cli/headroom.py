from pathlib import Path
from typing import Annotated

from cachecliff.api import headroom as api
from cachecliff.cli._answers import Json, Logs, also_print, page_with, print_answer, progress_bar
from cachecliff.cli._flags import Flags
from cachecliff.cli._run_options import Force
from cachecliff.files import PAGE, claim_output
from cachecliff.report.headroom.text import in_words
from cachecliff.reuse.controls import Replay
from cachecliff.settings import Keys
from cachecliff.traces.options import ReadOptions


def headroom(
    logs: Logs,
    keys: Annotated[Keys, Flags(Replay, ReadOptions)],
    report: Annotated[Path | None, page_with("the curve and the controls")] = None,
    json: Json = False,
    verbose: Annotated[bool, also_print("the assumptions and each file's SHA-256")] = False,
    force: Force = False,
) -> None:
    """Find the most that KV offload could add to the hit rate of a request log.

    \b
    cachecliff headroom resources/examples/chat.jsonl --gpu-tokens 131072
    """
    page = claim_output(report, PAGE, [*logs, *keys.values()], force)
    with progress_bar() as bar:
        answer = api.headroom(logs, progress=bar.reading, **keys)
        if page:
            from cachecliff.report.headroom.page import headroom_page

            page.write(headroom_page(answer))
    print_answer(answer.as_dict() if json else in_words(answer, verbose), page)
