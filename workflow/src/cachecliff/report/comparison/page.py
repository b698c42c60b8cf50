"""The page that `cachecliff compare --report` writes."""

from typing import TYPE_CHECKING

from cachecliff.report.comparison.text import comparison_table
from cachecliff.report.page import render

if TYPE_CHECKING:
    from cachecliff.api.comparison import Comparison


def comparison_page(comparison: "Comparison") -> bytes:
    return render("compare.html.j2", comparison=comparison, rows=comparison_table(comparison))
