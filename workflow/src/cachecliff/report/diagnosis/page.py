"""The page that `cachecliff diagnose --report` writes. It is made to be shared, so it holds no prompt text."""

from cachecliff.report.diagnosis import advice, text
from cachecliff.report.page import render
from cachecliff.reuse.diagnosis.answer import Diagnosis

_SHOWN_GROUPS = 50


def diagnosis_page(answer: Diagnosis) -> bytes:
    return render("diagnosis.html.j2", answer=answer, words=text, advice=advice, most_groups=_SHOWN_GROUPS)
