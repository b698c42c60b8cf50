"""The study's claims and findings on the simulator: beside vLLM's scheduler, and beside the talk's closed form."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from cachecliff.evidence import Claim, Evidence, Finding, Status
from cachecliff.report.claims import own_claim
from cachecliff.report.simulation.study_figures import Agreement, SweepPoint

RESULT = "simulation/checks.json"
TOLERANCE_MS = 0.1


def claims(runs: list[Agreement], rows: list[SweepPoint]) -> Iterator[Claim]:
    def claim(key: str, title: str, unit: str, value: float, note: str) -> Claim:
        evidence = Evidence.REPORTED if key.startswith("vllm") else Evidence.MODELLED
        return own_claim(f"simulation.{key}", title, unit, value, evidence, RESULT, note)

    for run in runs:
        title = f"Requests of {run.name} on which the simulator equals vLLM's scheduler"
        note = f"Hits and preemptions exactly, and times to {TOLERANCE_MS} ms."
        status = Status.ARITHMETIC_ONLY if run.equal == run.requests else Status.DIFFERS
        equal = claim(f"vllm.{run.name}", title, "requests", run.equal, note)
        yield replace(equal, published=run.requests, tests_us=True, status=status)
    title = "Requests on which the simulator equals vLLM's scheduler, over all these runs"
    note = f"The runs have {sum(run.requests for run in runs):,} requests."
    yield claim(f"vllm.in_{len(runs)}_runs", title, "requests", sum(run.equal for run in runs), note)
    note = "The simulated figure is the mean TTFT of 16 clients in a closed loop, which is our reading of the batch."
    for slide in (11, 12):
        own = [row for row in rows if row.sweep == f"slide {slide}"]
        errors = [abs(row.ttft_s / row.reported_ttft_s - 1) for row in own if row.reported_ttft_s]
        title = f"Slide {slide}: mean error of the simulator on all its points"
        yield claim(f"slide{slide}.error", title, "%", 100 * fmean(errors), note)
    gap = max(abs(row.closed_form_reuse - row.reuse) for row in rows if row.sweep != "rate")
    title = "Slides 11 to 13: the largest gap in reuse between the closed form and the simulator"
    yield claim("slides.reuse_gap", title, "points", 100 * gap, "Both are models.")


def findings(found: list[Claim]) -> list[Finding]:
    *runs, total, slide_11, slide_12, gap = found
    asked = sum(int(run.published or 0) for run in runs)
    agreement = (
        f"The simulator gives the same hits, preemptions and times as vLLM's own scheduler for {total.reproduced:,.0f} "
        f"of the {asked:,} requests in {len(runs)} reference runs."
    )
    slides = (
        f"On the talk's slides, the closed form and the simulator differ in reuse by at most {gap.reproduced:.1f} "
        f"points. The simulator's mean TTFT misses slide 11 by {slide_11.reproduced:.0f}% and slide 12 by "
        f"{slide_12.reproduced:.0f}%. The talk does not say how it ran its batch, so either model may be misreading it."
    )
    return [
        Finding(agreement, total.evidence, (total.id,)),
        Finding(slides, Evidence.MODELLED, (gap.id, slide_11.id, slide_12.id)),
    ]
