"""The page that `cachecliff headroom --report` writes."""

from pathlib import Path

from cachecliff.files import write_whole
from cachecliff.report.headroom import figures
from cachecliff.report.headroom import text as words
from cachecliff.report.page import Readout, Slider, render
from cachecliff.reuse import Headroom
from cachecliff.reuse.answer import rates_at
from cachecliff.reuse.sweeps import control_points, curve_points
from cachecliff.traces import Trace


def write_page(path: Path, trace: Trace, answer: Headroom) -> None:
    """`trace` is the one that `answer` counted, with its controls already applied."""
    gpu_tokens = answer.gpu_blocks * answer.block_tokens
    controls = control_points(trace, gpu_tokens)
    curve, rows = list(map(vars, curve_points(answer))), list(map(vars, controls))
    series = [
        figures.Series(f"{count.title()} count", answer.evidence, count, curve, rows)
        for count in ("engine", "flat")
    ]
    sliders, readouts = _explorer(answer)
    page = render(
        "headroom.html.j2",
        answer=answer,
        name=Path(answer.sources[0].name).name,
        words=words,
        controls=controls,
        sliders=sliders,
        readouts=readouts,
        curve_svg=figures.curves(series, gpu_tokens).svg,
        controls_svg=figures.controls(series).svg,
    )
    write_whole(path, page)


def _explorer(answer: Headroom) -> tuple[list[Slider], list[Readout]]:
    size, tier_blocks = answer.block_tokens, answer.tier_blocks or 0
    level = max(len(answer.flat_curve.hits), len(answer.engine_curve.hits))
    doublings = {1 << bits for bits in range(level.bit_length() + 1)}
    gpus, tiers = sorted(doublings | {answer.gpu_blocks}), sorted(doublings | {0, tier_blocks})
    sliders = [
        Slider(label, [f"{blocks * size:,} tokens" for blocks in stops], stops.index(start))
        for label, stops, start in (
            ("GPU cache", gpus, answer.gpu_blocks),
            ("Offload tier", tiers, tier_blocks),
        )
    ]
    engine, flat = (
        [[rates_at(curve, gpu, size, tier) for tier in tiers] for gpu in gpus]
        for curve in (answer.engine_curve, answer.flat_curve)
    )
    readouts = [
        Readout(label, [[format(getattr(rates, field), layout) for rates in row] for row in grid])
        for label, grid, field, layout in (
            ("GPU hit rate", engine, "gpu_hit_rate", ".2%"),
            ("With the tier", engine, "tier_hit_rate", ".2%"),
            ("Headroom, points", engine, "headroom_pp", ".3f"),
            ("Flat GPU hit rate", flat, "gpu_hit_rate", ".2%"),
            ("Flat headroom", flat, "headroom_pp", ".3f"),
        )
    ]
    return sliders, readouts
