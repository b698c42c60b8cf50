"""The study's section on server tests: its findings, claims and figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cachecliff.calibration.verdict import OF_THE_PREDICTION, RunCheck
from cachecliff.evidence import Claim, Evidence, Finding, Status, Summary
from cachecliff.hardware.calibration import Calibration
from cachecliff.report.checking import TITLES, answer_of, findings_of, metrics_table, sent_line, shown
from cachecliff.report.figures import GREY, Picture, axes, draw_points, nothing, picture
from cachecliff.wording import listed

MOST_POINTS = 2000


@dataclass(frozen=True)
class SealedServer:
    """The first row of `table` is its headings. `verdict` is None until the held-out load has been measured."""

    id: str
    title: str
    evidence: Evidence
    verdict: str | None
    answer: str
    table: list[list[str]]
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        id: str,
        title: str,
        evidence: Evidence,
        basis: str,
        untested: Sequence[str],
        figures: Mapping[str, tuple[float, float, float]],
    ) -> "SealedServer":
        rows = [
            [TITLES[key], shown(key, one[0]), f"{shown(key, one[1])} to {shown(key, one[2])}"]
            for key, one in figures.items()
        ]
        notes = (
            basis,
            *[f"No measurement covers {listed(untested)}, so the range is wider."] * bool(untested),
        )
        answer = "The prediction is sealed, and its load has not been measured."
        return cls(id, title, evidence, None, answer, [["Figure", "Predicted", "Range"], *rows], notes)

    def judged(self, found: RunCheck, exploratory: bool) -> "SealedServer":
        sent = found.benchmark.sent
        answer = (
            " ".join(answer_of(found)[:2])
            + " This is exploratory: its load had been seen before this seal." * exploratory
        )
        if found.verdict == "inconclusive" and set(found.doubts) - OF_THE_PREDICTION:
            answer += f" `cachecliff retry server/{self.id}` allows another run."
        notes = (sent_line(found.benchmark, float(np.ptp(sent.start_s))), *self.notes, *findings_of(found))
        table = [["Figure", "Measured", "Predicted", "Range", "Position"], *metrics_table(found)[1:]]
        return replace(
            self,
            verdict=found.verdict + " (exploratory)" * exploratory,
            answer=answer,
            table=table,
            notes=notes,
        )


@dataclass(frozen=True)
class ServersSummary(Summary):
    tests: tuple[SealedServer, ...]


def basis_of(fitted: Calibration | None, refusal: str) -> str:
    if fitted:
        return (
            f"The model was calibrated on the training loads, which it then misses by {fitted.fit_error:.1%}."
        )
    return (
        f"The training loads were not used: {refusal}"
        if refusal
        else "No training load calibrated the model."
    )


def _claim(test: SealedServer) -> Claim:
    supported = test.verdict and test.evidence is not Evidence.SYNTHETIC
    return Claim(
        f"servers.{test.id}.verdict",
        f"Whether {test.title} behaves as its sealed prediction says",
        "",
        None,
        test.verdict,
        test.evidence,
        Status.ARITHMETIC_ONLY if supported else Status.NOT_RUN,
        f"servers/{test.id}/{'verdict' if test.verdict else 'seal'}.json",
        "The server's times are measured, and the prediction is modelled.",
    )


def summary_of(tests: Sequence[SealedServer]) -> ServersSummary:
    return ServersSummary(
        findings=tuple(
            Finding(f"{one.title}: {one.answer}", one.evidence, (_claim(one).id,))
            for one in tests
            if one.verdict
        ),
        not_run=tuple(
            f"{one.title}: {one.answer} Remove `seal_only` to measure it." for one in tests if not one.verdict
        ),
        claims=tuple(map(_claim, tests)),
        tests=tuple(tests),
    )


def requests_figure(found: RunCheck) -> Picture:
    sent, names = found.benchmark.sent, {"ttft_s": "Time to first token", "tpot_s": "Time per later token"}
    chosen = np.flatnonzero(sent.counted)
    chosen = chosen[:: len(chosen) // MOST_POINTS + 1]
    rows = [
        {"figure": title, "predicted_s": predicted, "measured_s": measured}
        for name, title in names.items()
        for predicted, measured in zip(
            *(getattr(side, name)[chosen].tolist() for side in (found.forecast, sent)), strict=True
        )
        if predicted > 0 and measured > 0
    ]
    if not rows:
        return nothing("No request was both predicted and measured")
    with axes(height_in=4.6) as (plot,):
        draw_points(plot, rows, "predicted_s", "measured_s", "figure", marker="o", alpha=0.6)
        times_s = [row[key] for row in rows for key in ("predicted_s", "measured_s")]
        ends = min(times_s) / 2, max(times_s) * 2
        plot.loglog(ends, ends, color=GREY, linestyle="--", label="As predicted")
        plot.set(xlim=ends, ylim=ends, xlabel="Predicted (s)", ylabel="Measured (s)")
        return picture(plot, rows)
