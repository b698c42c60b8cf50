"""The figures of the experiments that test no law: polluters, set conflict and step times."""

from cachecliff.cliff.rule import case_of
from cachecliff.cliff.seal import Seal
from cachecliff.probe.experiments.set_conflict import SetConflict
from cachecliff.probe.experiments.step_times import JUDGED, StepTimes
from cachecliff.probe.measurement import Measurement
from cachecliff.records import Json
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, name_rows, nothing, picture, point_style
from cachecliff.report.residency.figures import ARMS


def polluters(made: Measurement) -> Picture:
    if not made.curves or not (l2_bytes := made.l2_bytes):
        return nothing("No curve could be measured")
    curves = sorted(made.curves, key=lambda one: (one.blob, made.protocol.arms.index(one.arm)))
    with axes(height_in=1 + 0.45 * len(curves)) as (plot,):
        for at, one in enumerate(curves):
            colour, (low, high) = PALETTE[made.protocol.arms.index(one.arm)], one.interval_bytes
            end = high / l2_bytes if high else made.protocol.levels[-1]
            plot.plot([low / l2_bytes, end], [at, at], marker="|", color=colour)
            if one.half_survival_bytes is None:
                plot.plot(end, at, ">", color=GREY, label="never half gone")
            else:
                plot.plot(one.half_survival_bytes / l2_bytes, at, **point_style(made.evidence, colour))
        name_rows(plot, [f"{ARMS[one.arm]}\nblob {one.blob:g} × L2" for one in curves])
        plot.set(xlabel="Pollution at half-survival (× L2)", xlim=(0, 1.1 * plot.get_xlim()[1]))
        rows = [
            {"arm": one.arm, "blob_bytes": one.blob_bytes, "half_survival_bytes": one.half_survival_bytes}
            | dict(zip(("low_bytes", "high_bytes"), one.interval_bytes, strict=True))
            | {"evidence": made.evidence}
            for one in curves
        ]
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
        plot.set(xlabel=f"Timed, in ms ({made.evidence})", ylabel="Sealed prediction, in ms (modelled)")
        return picture(plot, [vars(step) | {"timed_ms": ms, "evidence": made.evidence} for step, ms in pairs])
