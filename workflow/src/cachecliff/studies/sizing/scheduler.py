"""The step that checks the simulator against vLLM's scheduler, and the talk's closed form against the simulator."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from cachecliff.closed_form.working_sets import WorkingSets
from cachecliff.evidence import Summary
from cachecliff.files import json_bytes, read_as, read_json, six_digits
from cachecliff.planning.sizing.assumed import outcome_of
from cachecliff.records import Json, document, encode
from cachecliff.report.simulation.study import TOLERANCE_MS, claims, findings
from cachecliff.report.simulation.study_figures import (
    Agreement,
    SweepPoint,
    agreement_figure,
    comparison_figure,
)
from cachecliff.report.sizing.stored import Bar, TalkCheck, TierValidation
from cachecliff.reuse import arrange
from cachecliff.serving.step_time import read_step_time
from cachecliff.simulator import Deployment, simulate, workload_of
from cachecliff.simulator.assumed import assumed_workload
from cachecliff.simulator.scenario import Scenario, load_scenario
from cachecliff.studies.sizing.slides import changed
from cachecliff.traces import read_trace

SLIDE_REQUESTS = 480
RATES_PER_S = (1, 2, 4, 6, 7, 8, 9)


def agreement(case: Json, folder: Path, log: Path) -> Agreement:
    """One reference run. Its answer has each request's hit, preemptions, first token and finish."""
    limits = {
        key: case[key] for key in ("gpu_blocks", "max_num_batched_tokens", "max_num_seqs", "scheduling")
    }
    deployment = Deployment(step_time=read_step_time(folder / case["step_time"]), **limits)
    run = simulate(deployment, workload_of(arrange(read_trace(log), requests=case["requests"]), ties="keep"))
    theirs = np.genfromtxt(folder / case["answer"], delimiter=",", names=True)
    cached, preemptions, first_s, finish_s = (
        theirs[name] for name in ("cached_tokens", "preemptions", "first_token_s", "finish_s")
    )
    off_ms = 1e3 * np.maximum(abs(run.first_token_s - first_s), abs(run.finish_s - finish_s))
    same = (run.cached_tokens == cached) & (run.preemptions == preemptions) & (off_ms <= TOLERANCE_MS)
    return Agreement(
        Path(case["answer"]).stem,
        run.requests,
        int(same.sum()),
        int(preemptions.sum()),
        round(float(off_ms.max()), 3),
        first_s - run.arrival_s,
        run.first_token_s - run.arrival_s,
    )


def _compared(sweep: str, bar: Bar, scenario: Scenario, requests: int | None = SLIDE_REQUESTS) -> SweepPoint:
    assert scenario.workload
    server = scenario.server()
    deployment = Deployment(server, tiers=scenario.tiers, gpu_memory_share=scenario.gpu_memory_share)
    run = simulate(deployment, assumed_workload(scenario.workload, server, requests=requests))
    closed_form = (six_digits(bar.reuse), six_digits(bar.ttft_s) or None)
    simulated = (six_digits(run.hit_rate), six_digits(run.ttft_s.mean))
    return SweepPoint(sweep, bar.setting, *closed_form, *simulated, bar.reported_ttft_s)


def _slides(talk: TalkCheck, platform: Scenario) -> Iterator[SweepPoint]:
    """Both models get the working set that the closed form fitted to slide 12."""
    assert platform.workload and platform.workload.batch
    fitted_bytes = talk.slide_12.fitted_working_set_gb * 1e9
    for bar in talk.slide_11.bars:
        yield _compared("slide 11", bar, changed(platform, {"reuse": bar.setting}))
    fitted = changed(platform, {"working_set_bytes": fitted_bytes})
    for bar in talk.slide_12.bars:
        tier = platform.tiers[0].model_copy(update={"capacity_bytes": round(bar.setting * 1e9)})
        yield _compared("slide 12", bar, fitted.model_copy(update={"tiers": (tier,)}))
    for bar in talk.slide_13.bars:
        session = {"working_set_bytes": fitted_bytes * bar.setting / platform.workload.batch}
        yield _compared("slide 13", bar, changed(platform, session, batch=round(bar.setting)))


def _rates(chat: Scenario) -> Iterator[SweepPoint]:
    for rate in RATES_PER_S:
        scenario = changed(chat, {}, requests_per_s=float(rate))
        demand = WorkingSets(scenario, scenario.server())
        outcome = outcome_of(demand, demand.hierarchy)
        yield _compared("rate", Bar(rate, outcome.reuse, outcome.ttft_s or 0.0), scenario, None)


def check(
    *,
    references: list[Path],
    logs: list[Path],
    platform: Path,
    chat: Path,
    calibration: Path,
    validation: Path,
    checks: Path,
    figures: list[Path],
    summary: Path,
) -> None:
    """`references` starts with the list of cases. Those on the Mooncake trace run only if `logs` has it.

    The cases with a tier or drafts need a server as well as step times, and are left to the tests.
    """
    folder = references[0].parent
    runs = [
        agreement(case, folder, logs[0] if case["log"] == "mooncake" else folder / case["log"])
        for case in read_json(references[0])
        if (logs or case["log"] != "mooncake") and not case.keys() & {"cpu_blocks", "draft_tokens"}
    ]
    rows = [
        *_slides(read_as(TierValidation, validation).talk, load_scenario(platform, calibration=calibration)),
        *_rates(load_scenario(chat, calibration=calibration)),
    ]
    agreement_figure(runs).write(figures[:3])
    comparison_figure(rows).write(figures[3:])
    totals = [{key: value for key, value in vars(run).items() if not key.endswith("ttft_s")} for run in runs]
    checks.write_bytes(json_bytes(document("simulation-checks", runs=totals, comparisons=rows)))
    found = list(claims(runs, rows))
    summary.write_bytes(json_bytes(encode(Summary(tuple(findings(found)), (), tuple(found)))))
