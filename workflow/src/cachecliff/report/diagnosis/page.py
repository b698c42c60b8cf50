"""The page that `cachecliff diagnose --report` writes. It is made to be shared, so it holds no prompt text."""

from typing import TYPE_CHECKING

from cachecliff.report.charts import Axis, Chart, Colour, Mark, Series, show_share
from cachecliff.report.diagnosis import text
from cachecliff.report.page import render
from cachecliff.units import show_span

if TYPE_CHECKING:
    from cachecliff.api.diagnosis import Diagnosis

_SHOWN_GROUPS, _MOST_MARKS = 50, 8
# What no change can win is grey.
_COLOURS: dict[str, Colour] = {
    "hit": "blue",
    "broken_prefix": "red",
    "evicted": "green",
    "split_cache": "violet",
    "new_content": "line",
    "partial_block": "soft",
}


def _over_time(answer: "Diagnosis") -> Chart:
    timed = answer.periods[0].start.seconds is not None
    starts = [(one.start.seconds or 0) if timed else one.start.request for one in answer.periods]
    began = {}
    for breaks in text.by_fault(answer.breaks)[:_MOST_MARKS]:
        first = min((one.first for one in breaks), key=lambda moment: moment.request)
        began[breaks[0].fault] = (first.seconds or 0) if timed else first.request
    tokens = [{"hit": one.hit_tokens, **vars(one.missed_tokens)} for one in answer.periods]
    names = {"hit": "Hit"} | {cause: words[1] for cause, words in text.CAUSES.items()}
    series = [
        Series(
            name, starts, [one[cause] / max(sum(one.values()), 1) for one in tokens], "stack", _COLOURS[cause]
        )
        for cause, name in names.items()
        if any(one[cause] for one in tokens)
    ]
    across = Axis("Time since the log's start", show_span) if timed else Axis("Request")
    marks = [Mark(f"break {fault} began", x=moment) for fault, moment in began.items()]
    return Chart(
        "Where the prompt tokens go, over time", across, Axis("Prompt tokens", show_share), series, marks, 320
    )


def diagnosis_page(answer: "Diagnosis") -> bytes:
    return render(
        "diagnosis.html.j2",
        answer=answer,
        words=text,
        colours=list(_COLOURS.values()),
        over_time=_over_time(answer),
        most_groups=_SHOWN_GROUPS,
    )
