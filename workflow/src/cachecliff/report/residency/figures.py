"""The residency figures: the anchor fit, half-survival against the laws, and raw survival curves."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes

from cachecliff.cliff import rule
from cachecliff.cliff.fit import Fit, survival
from cachecliff.cliff.laws import LAWS
from cachecliff.cliff.posthoc import CapacityFit
from cachecliff.cliff.rule import ObservedHalf
from cachecliff.cliff.seal import Estimator, Seal
from cachecliff.probe.measurement import Measurement
from cachecliff.records import Json
from cachecliff.report.figures import GREY, PALETTE, Picture, axes, draw_lines, nothing, picture, point_style

ARMS = {
    "unprotected": "Plain reads",
    "protected": "Protected blob",
    "writes": "Writes",
    "shared-reads": "Shared reads",
    "evict-first": "Evict-first reads",
}
_ARM_DASHES = dict(zip(ARMS, ("-", "--", "--", "-.", ":"), strict=True))
_ESTIMATORS = {"sampled": "Timed by sampled lines", "whole-read": "Timed by a whole read"}
_DASHES = ("--", "-", "-.", (0, (3, 3)), "-", "-.")
# More bands than this would shade the whole panel.
_MOST_BANDS = 6


def anchor_fit(fitted: Fit, published_x_half: float) -> Picture:
    anchors, (fit, evidence) = fitted.anchors, fitted.found()
    devices = list(dict.fromkeys(anchor.device for anchor in anchors))
    shares = np.linspace(0, max(anchor.pollution_share for anchor in anchors), 101)
    curve = survival(shares, fit.k, fit.x_half).round(5)
    with axes() as (plot,):
        plot.plot(shares, curve, color="black", label=f"Refit: k = {fit.k:.2f}, x½ = {fit.x_half:.3f}")
        plot.axvline(
            published_x_half,
            color=GREY,
            linestyle=":",
            label=f"Published x½ = {published_x_half:.2f} (reported)",
        )
        for index, (device, colour) in enumerate(zip(devices, cycle(PALETTE), strict=False)):
            own = [anchor for anchor in anchors if anchor.device == device]
            plot.plot(
                [anchor.pollution_share for anchor in own],
                [anchor.survival for anchor in own],
                linestyle="none",
                # Nested sizes keep coinciding points visible.
                markersize=4 + 4 * (len(devices) - 1 - index),
                label=f"{device} ({own[0].evidence})",
                **point_style(own[0].evidence, colour),
            )
        plot.set(xlabel="Pollution (share of the L2)", ylabel="Survival (1 at no pollution)")
        line = [
            {
                "device": "refit",
                "pollution_share": float(x),
                "survival": float(y),
                "evidence": evidence,
            }
            for x, y in zip(shares, curve, strict=True)
        ]
        return picture(plot, [*map(vars, anchors), *line])


def _draw_observed(plot: Axes, observed: Sequence[ObservedHalf], evidence: str, scale: float) -> None:
    for seen in observed:
        if seen.half_survival_bytes is None:
            continue
        label = f"Held out ({evidence}{'' if seen.scored else ', not scored'})"
        x, colour = seen.blob_bytes / scale, "black" if seen.scored else "#999999"
        if seen.low_bytes is not None and seen.high_bytes is not None:
            ends = [seen.low_bytes / scale, seen.high_bytes / scale]
            plot.plot([x, x], ends, marker="_", markersize=12, color=colour)
        style: Json = point_style(evidence, colour) | {"linestyle": "none"}
        plot.plot(x, seen.half_survival_bytes / scale, label=label, **style)


def half_survival(sealed: Seal, measured: Json, post_hoc: CapacityFit | None = None) -> Picture:
    """One panel for each estimator that a law is about."""
    unit, scale = ("KiB", 1024) if sealed.protocol.device == "cpu" else ("MB", 1e6)
    blobs, evidence = np.array([blob.bytes for blob in sealed.blobs]), measured["evidence"]
    # A law keeps its look from figure to figure, and its dashes show it where two laws coincide.
    looks = dict(zip(LAWS, zip(cycle(PALETTE), cycle(_DASHES)), strict=False))
    estimators: list[Estimator] = sorted(set(map(sealed.estimator, sealed.predictions))) or ["sampled"]
    rows: list[Json] = []
    with axes(panels=len(estimators), height_in=3.9 * len(estimators)) as plots:
        for plot, estimator in zip(plots, estimators, strict=True):
            named = {"estimator": estimator} if sealed.estimators else {}
            series = [
                (LAWS[law].title, values, sealed.evidence[law], looks[law])
                for law, values in sealed.predictions.items()
                if sealed.estimator(law) == estimator
            ]
            if post_hoc:
                line = post_hoc.slope * (sealed.l2_bytes - blobs) + post_hoc.offset_bytes
                series.append(("Post hoc line, no verdict", line.round().tolist(), evidence, (GREY, ":")))
            for title, values, its_evidence, (colour, dashes) in series:
                plot.plot(
                    blobs / scale, np.array(values) / scale, linestyle=dashes, color=colour, label=title
                )
                if not post_hoc and len(series) <= _MOST_BANDS:
                    low, high = ((np.array(values) + side * sealed.band_bytes) / scale for side in (-1, 1))
                    plot.fill_between(blobs / scale, low.clip(0), high, color=colour, alpha=0.08, linewidth=0)
                rows += [
                    {
                        "series": title,
                        "blob_bytes": int(blob),
                        "half_survival_bytes": value,
                        "evidence": its_evidence,
                    }
                    | named
                    for blob, value in zip(blobs, values, strict=True)
                ]
            observed = rule.observations(sealed, measured, estimator)
            rows += [{"series": "held out", **vars(seen), "evidence": evidence, **named} for seen in observed]
            _draw_observed(plot, observed, evidence, scale)
            plot.set(xlabel=f"Blob size ({unit})", ylabel=f"Pollution at half-survival ({unit})")
            plot.set_title(_ESTIMATORS[estimator] if named else "")
        return picture(plots[0], rows)


def survival_curves(campaigns: Sequence[tuple[str, Measurement]]) -> Picture:
    """Normalised above and absolute below, because the choice changes which law seems to fit."""
    curves = [(role, made, curve) for role, made in campaigns for curve in made.curves if curve.sampled]
    if not curves:
        return nothing("No curve could be measured")
    colours = dict(zip(sorted({curve.blob for _, _, curve in curves}), cycle(PALETTE), strict=False))
    rows: list[Json] = []
    with axes(panels=2, height_in=6.4) as plots:
        for role, made, curve in curves:
            assert curve.sampled and made.l2_bytes
            name = f"Blob {curve.blob:g} × L2, {role} ({made.evidence})"
            own = [
                {"series": name, "device": made.name, "arm": curve.arm, "blob_bytes": curve.blob_bytes}
                | {"pollution_bytes": level, "pollution_share": level / made.l2_bytes}
                | {"normalised": normalised, "absolute": absolute, "evidence": made.evidence}
                for level, normalised, absolute in zip(
                    curve.pollution_bytes, curve.sampled.normalised, curve.sampled.absolute, strict=True
                )
            ]
            looks = {
                "palette": {name: colours[curve.blob]},
                "linestyle": _ARM_DASHES[curve.arm],
                "markersize": 4,
            }
            for plot, column in zip(plots, ("normalised", "absolute"), strict=True):
                draw_lines(plot, own, "pollution_share", column, "series", **looks)
                plot.lines[-1].set_label(name if curve.arm == "unprotected" else "")
            rows += own
        plots[0].axhline(0.5, color=GREY, linestyle=":")
        plots[0].set(xlabel="", ylabel="Survival (1 at no pollution)")
        plots[1].set(xlabel="Pollution (share of the L2)", ylabel="Survival (absolute)")
        arms = dict.fromkeys(curve.arm for _, _, curve in curves)
        for arm in arms if len(arms) > 1 else ():
            plots[0].plot([], [], color=GREY, linestyle=_ARM_DASHES[arm], label=ARMS[arm])
        return picture(plots[0], rows)
