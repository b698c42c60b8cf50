"""The figures of the experiments that test no law: polluters, set conflict and step times."""

from itertools import cycle

from cachecliff.cliff.rule import case_of
from cachecliff.cliff.seal import Seal
from cachecliff.probe.experiments.set_conflict import SetConflict
from cachecliff.probe.experiments.step_times import JUDGED, StepTimes
from cachecliff.probe.measurement import Measurement
from cachecliff.records import Json
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, picture, point_style
from cachecliff.report.residency.figures import ARMS, nothing


def polluters(made: Measurement) -> Picture:
    if not made.curves or not (l2_bytes := made.l2_bytes):
        return nothing("No curve could be measured")
    rows: list[Json] = []
    with axes() as (plot,):
        for index, (arm, colour) in enumerate(zip(made.protocol.arms, cycle(PALETTE), strict=False)):
            curves = [curve for curve in made.curves if curve.arm == arm]
            rows += [
                {"arm": arm, "blob_bytes": one.blob_bytes, "half_survival_bytes": one.half_survival_bytes}
                | dict(zip(("low_bytes", "high_bytes"), one.interval_bytes, strict=True))
                | {"evidence": made.evidence}
                for one in curves
            ]
            # A small shift keeps the arms apart where they agree.
            points = [(c.blob + 0.004 * index, c.half_survival_bytes, *c.interval_bytes) for c in curves]
            for blob, half, low, high in points:
                top = high / l2_bytes if high else made.protocol.levels[-1]
                plot.plot([blob, blob], [low / l2_bytes, top], marker="_" if half else "^", color=colour)
            crossed = [(blob, half / l2_bytes) for blob, half, _, _ in points if half is not None]
            label = ARMS[arm] if len(crossed) == len(points) else f"{ARMS[arm]} (▲: never half gone)"
            style = point_style(made.evidence, colour)
            plot.plot(
                [x for x, _ in crossed], [y for _, y in crossed], linestyle="none", label=label, **style
            )
        plot.set(xlabel="Blob (share of the L2)", ylabel="Pollution at half-survival (share of the L2)")
        plot.set(xlim=(0, max(made.protocol.blobs) + 0.1), ylim=(0, 1.1 * plot.get_ylim()[1]))
        plot.legend()
        return picture(plot, rows)


def caps(made: Measurement, found: SetConflict) -> Picture:
    shares = [granted / (made.l2_bytes or 1) for granted in found.granted_bytes]
    with axes() as (plot,):
        ends = [0, 1.1 * max(shares)]
        plot.plot(ends, [found.ways * end for end in ends], "--", color=PALETTE[0], label="A way partition")
        plot.plot(ends, [found.ways] * 2, "-.", color=PALETTE[1], label="A global quota")
        style = point_style(made.evidence, "black")
        plot.plot(shares, found.caps, linestyle="none", label=f"Median cap ({made.evidence})", **style)
        plot.set(xlabel="Set-aside (share of the L2)", ylabel="Protected lines that one set keeps")
        plot.legend()
        rows = [
            {"set_aside_bytes": granted, "cap_lines": cap, "ways": found.ways, "evidence": made.evidence}
            for granted, cap in zip(found.granted_bytes, found.caps, strict=True)
        ]
        return picture(plot, rows)


def steps(made: Measurement, timed: StepTimes, sealed: Seal) -> Picture:
    steady_ms = {case_of(row): row.steady_ms for row in timed.rows}
    pairs = [(step, ms) for step in sealed.step_times if (ms := steady_ms.get(case_of(step)))]
    if not pairs:
        return nothing("No step was both predicted and timed")
    with axes() as (plot,):
        ends = [extreme(ms for _, ms in pairs) for extreme in (min, max)]
        plot.loglog(ends, ends, ":", color=GREY, label="Predicted equals timed")
        for kind, colour in zip(JUDGED, PALETTE, strict=False):
            own = [(ms, step.ms) for step, ms in pairs if step.kind == kind]
            style: Json = point_style(made.evidence, colour) | {"linestyle": "none", "markersize": 4}
            plot.plot([x for x, _ in own], [y for _, y in own], label=kind.capitalize(), **style)
        for axis in (plot.xaxis, plot.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        plot.set(xlabel=f"Timed, in ms ({made.evidence})", ylabel="Sealed prediction, in ms (modelled)")
        plot.legend()
        return picture(plot, [vars(step) | {"timed_ms": ms, "evidence": made.evidence} for step, ms in pairs])
