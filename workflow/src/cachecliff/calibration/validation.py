"""The model beside real servers: the long fit's stored predictions, scored, and a sample simulated again."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np

from cachecliff.calibration.published import RULES, read_closed_loops, read_split_loops
from cachecliff.calibration.records import Coverage, Ladder, RunPoint, Scored, ServersCheck, StageFigure
from cachecliff.calibration.scores import (
    Folds,
    Predicted,
    load_errors,
    mean_errors,
    read_predicted,
    read_stages,
)
from cachecliff.files import read_as
from cachecliff.serving.engines import TITLES

SATURATED_TTFT_S = 10.0
"""A stage is saturated once its 90th percentile of TTFT passes this. Below saturation it is a few seconds."""
LARGE_GAIN = 0.5


def _scored(name: str, rows: Sequence[Predicted]) -> Scored:
    return Scored(name, len(rows), *mean_errors(rows))


def _by_generation(rows: Sequence[Predicted]) -> tuple[Scored, ...]:
    return tuple(
        _scored(name, [row for row in rows if row.loop.load.server.gpu.generation == name])
        for name in ("hopper", "blackwell")
    )


def _ladders(stages: Sequence[StageFigure]) -> Iterator[Ladder]:
    tails = (row for row in stages if row.figure == "ttft_p90_s")
    for (source, arm), group in groupby(tails, lambda row: (row.source, row.arm)):
        if len(rows := list(group)) >= 4:
            theirs, ours = (
                next((n for n, p90_s in enumerate(each) if p90_s > SATURATED_TTFT_S), len(rows))
                for each in ([row.measured for row in rows], [row.predicted for row in rows])
            )
            rates = [*(row.stage for row in rows), None]
            yield Ladder(source, arm, rates[theirs], rates[ours], abs(theirs - ours))


def _coverage(runs: str, figure: str, rows: Sequence[tuple[float, float, float, float]]) -> Coverage:
    measured, predicted, low, high = np.array(rows).T
    inside = float(np.mean((low <= measured) & (measured <= high)))
    if figure == "gain":
        return Coverage(runs, figure, len(rows), float(np.mean(np.abs(predicted - measured))), inside, None)
    error = float(np.mean(np.abs(predicted / measured - 1)))
    return Coverage(runs, figure, len(rows), error, inside, float(np.median(high / low)))


def _kind_of_run(source: str) -> str:
    if source == "request-logs":
        return "Overloaded logs on RTX cards"
    return f"Routers and tiers under {'SGLang' if 'sglang' in source or 'mooncake' in source else 'vLLM'}"


def _coverages(closed: Sequence[Predicted], stages: Sequence[StageFigure]) -> Iterator[Coverage]:
    """The gains are split at `LARGE_GAIN`. The last two are over all the times before them."""
    groups: dict[tuple[str, str], list[tuple[float, float, float, float]]] = {}
    for row in closed:
        load, (ttft_low, ttft_high, tpot_low, tpot_high) = row.loop.load, row.ends_s
        runs = f"Closed loops under {TITLES[load.server.engine]}"
        groups.setdefault((runs, "ttft"), []).append((load.ttft_s, row.ttft_s, ttft_low, ttft_high))
        groups.setdefault((runs, "tpot"), []).append((load.tpot_s, row.tpot_s, tpot_low, tpot_high))
    for one in stages:
        size = "Gains of 50% or more" if one.measured >= LARGE_GAIN else "Gains under 50%"
        key = (size, "gain") if one.figure == "gain" else (_kind_of_run(one.source), one.figure[:4])
        if one.figure != "ttft_p90_s":
            groups.setdefault(key, []).append((one.measured, one.predicted, one.low, one.high))
    for name in ("ttft", "tpot"):
        groups["All", name] = [row for key, rows in groups.items() if key[1] == name for row in rows]
    return (_coverage(*key, rows) for key, rows in groups.items())


def check_servers(
    closed_loops: Path, split: Path, predictions: Path, folds: Path, stages: Path
) -> ServersCheck:
    (loops, unusable), (splits, unbuilt) = read_closed_loops(closed_loops), read_split_loops(split)
    predicted, staged = read_predicted(predictions, loops + splits), read_stages(stages)
    unseen = {row.loop.place: row for row in predicted if row.left_out == "set-up"}
    vllm = [row for row in unseen.values() if row.loop.load.server.engine == "vllm" and not row.loop.split]
    fitted = [row for row in unseen.values() if row.loop.fitted]
    drifts = []
    for fold in read_as(Folds, folds).folds:
        row = unseen[fold.place]
        run = row.loop.load.simulated(fold.constants)
        drifts.append(max(abs(run.ttft_s.mean / row.ttft_s - 1), abs(run.tpot_s.mean / row.tpot_s - 1)))
    aside = Counter(loop.set_aside for loop in loops)
    return ServersCheck(
        kept=_by_generation([row for row in vllm if row.loop.fitted]),
        every_row=_by_generation(vllm),
        split=_scored("split", [row for row in unseen.values() if row.loop.split]),
        errors=load_errors(predicted),
        set_aside={rule: aside[rule] for rule in RULES},
        unusable_rows=unusable + unbuilt,
        resimulated=len(drifts),
        drift=round(max(drifts), 3),
        coverage=tuple(_coverages(fitted, staged)),
        ladders=tuple(_ladders(staged)),
        stages=tuple(staged),
        points=tuple(
            RunPoint(
                load.server.engine,
                load.server.gpu.generation,
                load.ttft_s,
                row.ttft_s,
                load.tpot_s,
                row.tpot_s,
            )
            for row in fitted
            for load in [row.loop.load]
        ),
    )
