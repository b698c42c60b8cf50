"""The page that `cachecliff diagnose --report` writes. It is made to be shared, so it holds no prompt text."""

from pathlib import Path

from cachecliff.files import write_whole
from cachecliff.report.diagnosis import advice, text
from cachecliff.report.page import render
from cachecliff.reuse.diagnosis.answer import Diagnosis

_SHOWN_GROUPS = 50


def write_page(path: Path, answer: Diagnosis) -> None:
    page = render("diagnosis.html.j2", answer=answer, words=text, advice=advice, most_groups=_SHOWN_GROUPS)
    write_whole(path, page)
