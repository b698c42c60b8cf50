"""The page that `cachecliff diagnose --report` writes. It is made to be shared, so it holds no prompt text."""

from typing import TYPE_CHECKING

from cachecliff.report.diagnosis import text
from cachecliff.report.page import render

if TYPE_CHECKING:
    from cachecliff.api.diagnosis import Diagnosis

_SHOWN_GROUPS = 50


def diagnosis_page(answer: "Diagnosis") -> bytes:
    return render("diagnosis.html.j2", answer=answer, words=text, most_groups=_SHOWN_GROUPS)
