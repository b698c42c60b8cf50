"""The model beside real servers: the long fit's errors, a sample of it simulated again, and runs never fitted."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from cachecliff.calibration.published import RULES, read_closed_loops
from cachecliff.calibration.records import RunPoint, Scored, ServersCheck
from cachecliff.calibration.scores import Folds, Predicted, load_errors, mean_errors, read_predicted
from cachecliff.calibration.unfitted import simulate_ladders, simulate_logs
from cachecliff.files import read_as
from cachecliff.hardware.calibration import shipped_calibration


def _scored(rows: Sequence[Predicted]) -> tuple[Scored, ...]:
    """For each generation, and then for each GPU."""
    groups: dict[str, list[Predicted]] = {"hopper": [], "blackwell": []}
    for row in sorted(rows, key=lambda row: row.loop.load.server.gpu.memory_bytes):
        for gpus in (row.loop.load.server.gpu.generation, row.loop.load.server.gpu.name):
            groups.setdefault(gpus, []).append(row)
    return tuple(Scored(gpus, len(group), *mean_errors(group)) for gpus, group in groups.items() if group)


def check_servers(
    closed_loops: Path, predictions: Path, folds: Path, ladders: Path, runs: Path, requests: Path
) -> ServersCheck:
    loops, unusable = read_closed_loops(closed_loops)
    predicted = read_predicted(predictions, loops)
    vllm = {
        row.loop.place: row
        for row in predicted
        if row.loop.load.server.engine == "vllm" and row.left_out == "set-up"
    }
    kept = [row for row in vllm.values() if not row.loop.set_aside]
    drifts = []
    for fold in read_as(Folds, folds).folds:
        row = vllm[fold.place]
        run = row.loop.load.simulated(fold.constants)
        drifts.append(max(abs(run.ttft_s.mean / row.ttft_s - 1), abs(run.tpot_s.mean / row.tpot_s - 1)))
    aside = Counter(loop.set_aside for loop in loops)
    return ServersCheck(
        kept=_scored(kept),
        every_row=_scored(list(vllm.values())),
        errors=load_errors(predicted),
        set_aside={rule: aside[rule] for rule in RULES},
        unusable_rows=unusable,
        resimulated=len(drifts),
        drift=round(max(drifts), 3),
        ladders=simulate_ladders(ladders, shipped_calibration()),
        logged_runs=simulate_logs(runs, requests, shipped_calibration()),
        points=tuple(
            RunPoint(
                load.server.gpu.generation,
                load.server.family,
                load.ttft_s,
                row.ttft_s,
                load.tpot_s,
                row.tpot_s,
            )
            for row in kept
            for load in [row.loop.load]
        ),
    )
